// An input is an archive without its header and footer: the length of its chunks, the chunks, and the index.
// The corpus starts from real archives, and every checksum of stored bytes is repaired, so that mutations
// reach the reader and the unpacker. They must throw an Error, or write each byte that the index promises.
// Every tensor of up to kBaseBytes is given the same base.
#include <cstdlib>
#include <fstream>

#include "archive/packer.h"
#include "archive/unpacker.h"
#include "base/dtype.h"
#include "codec/envelope.h"
#include "store/container.h"
#include "support/memory_storage.h"
#include "support/temp_folder.h"

namespace {

using namespace tidemill;
using namespace tidemill::archive;
using testing::MemoryStorage;

using Length = uint16_t;

struct CountingFile : store::WriteFile {
  void append(std::span<const ConstBytes> blocks) override {
    for (const ConstBytes block : blocks) bytes += block.size();
  }
  void finish() override {}

  uint64_t bytes = 0;
};

std::string input_of(const std::string& chunks, const std::string& index) {
  const auto length = static_cast<Length>(chunks.size());
  return std::string(reinterpret_cast<const char*>(&length), sizeof length) + chunks + index;
}

constexpr size_t kBaseBytes = 8192;

std::string noise(size_t size) {
  std::string bytes(size, '\0');
  std::minstd_rand random(1);
  for (char& byte : bytes) byte = static_cast<char>(60 + random() % 4);
  return bytes;
}

std::optional<BaseTensor> base_for(DType dtype, const Shape& shape) {
  static const auto storage = [] {
    auto made = std::make_shared<MemoryStorage>();
    store::write_whole(*made, "base", noise(kBaseBytes));
    return made;
  }();
  if (byte_size(dtype, shape) > kBaseBytes) return std::nullopt;
  return BaseTensor{storage, "base", 0, byte_size(dtype, shape)};
}

enum class Values : uint8_t { kZeros, kNoise, kNearTheBase };

// A file of zeros is small when packed, however many tiles and batches it has.
std::string packed(Codec codec, const std::vector<Span>& spans, Values values) {
  std::string contents;
  Bases bases;
  for (size_t i = 0; i < spans.size(); ++i) {
    const size_t size = byte_size(spans[i].dtype, spans[i].shape);
    contents += values == Values::kZeros ? std::string(size, '\0') : noise(size);
    if (values == Values::kNearTheBase) bases[i] = base_for(spans[i].dtype, spans[i].shape).value();
  }
  // The second tensor then differs a little from its base, and the last does not.
  for (size_t i = 3; values == Values::kNearTheBase && i < 1000; i += 28) ++contents[i];
  MemoryStorage storage;
  store::write_whole(storage, "in", contents);
  Packer packer(storage.create("out"), {codec}, 1);
  const size_t over_a_base = packer.add(*storage.open("in"), spans, nullptr, bases).size();
  if (over_a_base != (bases.empty() ? 0 : 2)) std::abort();
  packer.finish(R"(["archive",1,[]])");
  const store::Container container = store::read_container(*storage.open("out"), store::FileKind::kTensors);
  const size_t chunk_bytes = container.index_offset - store::kHeaderBytes;
  return input_of(storage.contents("out").substr(store::kHeaderBytes, chunk_bytes), container.index);
}

std::vector<std::string> make_seeds() {
  const std::vector<Span> small = {{"head", DType::kUInt8, {3}},
                                   {"matrix", DType::kFloat32, {20, 33}},
                                   {"empty", DType::kInt64, {0, 4}},
                                   {"scalar", DType::kFloat64, {}},
                                   {"tail", DType::kBFloat16, {2, 5, 70}}};
  std::vector<std::string> seeds;
  for (const Codec codec : {Codec::kAns, Codec::kZstd, Codec::kNone})
    seeds.push_back(packed(codec, small, Values::kNoise));
  seeds.push_back(packed(Codec::kAns, small, Values::kNearTheBase));
  for (const Shape& shape : {Shape{300, 4099}, Shape{2, 300'001}, Shape{1'200'000}})
    seeds.push_back(packed(Codec::kZstd, {small[0], {"wide", DType::kFloat32, shape}}, Values::kZeros));
  return seeds;
}

// Returns the number of bytes unpacked.
uint64_t unpack(std::string_view input) {
  Length length = 0;
  if (input.size() < sizeof length) return 0;
  std::memcpy(&length, input.data(), sizeof length);
  input.remove_prefix(sizeof length);
  const std::string_view chunks = input.substr(0, length);
  std::string file = store::make_header(store::FileKind::kTensors).append(chunks);

  store::Index index = store::decode_index(input.substr(chunks.size()), file.size());
  for (store::TensorEntry& entry : index.tensors) {
    for (store::ChunkEntry& chunk : entry.chunks) {
      if (chunk.form == store::ChunkForm::kSame) continue;
      const Bytes stored = std::as_writable_bytes(std::span(file)).subspan(chunk.offset, chunk.size);
      chunk.checksum = codec::checksum(stored.subspan(sizeof chunk.checksum));
      std::memcpy(stored.data(), &chunk.checksum, sizeof chunk.checksum);
    }
  }
  file += store::make_trailer(store::encode_index(index), file.size()).bytes;

  const auto storage = std::make_shared<MemoryStorage>();
  store::write_whole(*storage, "archive", file);
  const auto reader = store::Reader::open_file(storage, "archive");
  Bases bases;
  for (const size_t i : positions_needing_a_base(index.tensors)) {
    if (const auto base = base_for(index.tensors[i].dtype, index.tensors[i].box.shape)) bases[i] = *base;
  }
  if (!bases.empty()) Unpacker(reader->rank_file(0), 1).verify();
  Unpacker unpacker(reader->rank_file(0), 1, bases);
  // As two files, of which the first is the first tensor.
  const size_t split = std::min<size_t>(1, index.tensors.size());
  CountingFile out;
  unpacker.extract(0, split, out);
  unpacker.extract(split, index.tensors.size() - split, out);
  uint64_t promised = 0;
  for (const store::TensorEntry& entry : index.tensors) promised += byte_size(entry.dtype, entry.box.shape);
  if (out.bytes != promised) std::abort();
  return promised;
}

}  // namespace

// Adds a folder of seeds to the command line, unless that names a corpus or a failing input.
extern "C" int LLVMFuzzerInitialize(int* argc, char*** argv) {
  static std::vector<char*> arguments(*argv, *argv + *argc);
  if (std::any_of(arguments.begin() + 1, arguments.end(), [](const char* word) { return word[0] != '-'; }))
    return 0;
  static const testing::TempFolder corpus;
  static std::string path = corpus.path();
  size_t number = 0;
  for (const std::string& seed : make_seeds()) {
    if (unpack(seed) == 0) std::abort();  // A seed that is refused would leave the unpacker untested.
    std::ofstream(corpus.path() / std::to_string(++number), std::ios::binary) << seed;
  }
  arguments.insert(arguments.end(), {path.data(), nullptr});
  ++*argc;
  *argv = arguments.data();
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  try {
    unpack({reinterpret_cast<const char*>(data), size});
  } catch (const Error&) {
    // Refusing is right; anything else is a finding.
  }
  return 0;
}

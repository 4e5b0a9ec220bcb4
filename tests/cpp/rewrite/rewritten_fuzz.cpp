// Changes an index or a manifest in a folder of differences and thinned checkpoints, mends the checksums
// around it, and reads the folder. Mutation alone would never get as far as a base.
#include <cstdlib>

#include "rewrite/rewriter.h"
#include "snapshot/named_tensors.h"
#include "snapshot/snapshotter.h"
#include "support/memory_storage.h"

namespace {

using namespace tidemill;
using testing::MemoryStorage;

std::shared_ptr<MemoryStorage> make_folder() {
  auto storage = std::make_shared<MemoryStorage>();
  const auto folder = std::make_shared<store::Folder>(storage, "run");
  const auto drop = [](const std::string&) { return std::vector<std::string>{"b"}; };
  const auto rewriter =
      std::make_shared<rewrite::Rewriter>(folder, rewrite::RewriteOptions{true, true, drop});
  snapshot::Snapshotter snapshotter({.staging_bytes = 0});
  std::vector<uint32_t> values(1024);
  for (uint32_t i = 0; i < values.size(); ++i) values[i] = 0x3F800000U | i * i * 2654435761U >> 9;
  for (int64_t step = 0; step < 5; ++step) {
    for (uint32_t i = 0; i < 512; ++i) values[i] += i % 5;
    const Tensors tensors = {{"a", {values.data(), DType::kFloat32, {8, 64}, kHost}},
                             {"b", {values.data(), DType::kFloat32, {512}, kHost}},
                             {"c", {&values[512], DType::kFloat32, {512}, kHost}}};
    const store::Retention retention = either(store::keep_newest(3), store::keep_weights(2));
    snapshotter
        .save(snapshot::lazy_request(tensors),
              checkpoint_sink(folder, step, retention, nullptr, {{}, 1.0, rewriter}))
        ->result();
    rewriter->wait_for(100);
  }
  if (!store::read_manifest(*storage, "run/000001-step-0").base) std::abort();
  return storage;
}

// Each pair of bytes in `edits` is a position in the index and its new value.
store::FileIdentity edit(MemoryStorage& storage, const std::string& path, store::FileKind kind,
                         std::span<const uint8_t> edits) {
  store::Container container = read_container(*storage.open(path), kind);
  for (size_t i = 0; i + 1 < edits.size(); i += 2)
    container.index[edits[i] % container.index.size()] = char(edits[i + 1]);
  const store::Trailer trailer = store::make_trailer(container.index, container.index_offset);
  storage.contents(path).replace(container.index_offset, std::string::npos, trailer.bytes);
  return trailer.identity;
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static const std::shared_ptr<MemoryStorage> original = make_folder();
  if (size == 0) return 0;
  const std::shared_ptr<MemoryStorage> storage = original->after_power_cut(0);
  const std::vector<store::Checkpoint> all = store::Folder(storage, "run").list();
  const std::string& victim = all[data[0] / 2 % 4].path;
  const std::string manifest_path = store::join(victim, store::kManifestName);
  const std::span edits(data + 1, size - 1);
  if (data[0] % 2 == 0) {
    edit(*storage, manifest_path, store::FileKind::kManifest, edits);
  } else {
    store::Manifest manifest = store::read_manifest(*storage, victim);
    const std::string file = store::join(victim, store::rank_file_name(0, manifest.token));
    manifest.files[0] = edit(*storage, file, store::FileKind::kTensors, edits);
    storage->contents(manifest_path) = manifest_file(manifest);
  }
  for (const store::Checkpoint& each : all) {
    try {
      snapshot::verify(*store::Reader::open_folder(storage, each.path), 0);
    } catch (const Error&) {
      // Refusing is right; anything else is a finding.
    }
  }
  return 0;
}

// Edits valid chunks and blobs, and repairs their outer checksums so that the edits reach the parsers.
// Decoding must throw an Error or give the original values.
#include <cstdlib>

#include "base/dtype.h"
#include "codec/tiles.h"

namespace {

using namespace tidemill;
using namespace tidemill::codec;
using namespace tidemill::codec::testing;

struct Seed {
  TestTile tile;
  Chunk chunk;
  Chunk blob;
};

std::vector<Seed> make_seeds() {
  std::vector<Seed> seeds;
  for (uint64_t i = 0; i < 110; ++i) {
    TestTile tile = i == 1 ? make_tile(Kind::kScaled, {DType::kFloat64, 40, 500}) : random_tile(i, 2'000);
    const TensorView first_row{tile.bytes.data(), tile.shape.dtype, {1, tile.shape.cols}};
    Chunk blob(compress_bound(first_row));
    blob.resize(compress(first_row, blob));
    seeds.push_back({tile, encode(tile), blob});
  }
  return seeds;
}

void read_chunk(Chunk chunk, const TestTile& tile) {
  reseal(chunk);
  TestTile restored = tile.blank();
  Decoder().decode(chunk, tile.shape, restored.bytes.data(), tile.stride);
  if (restored.bytes != tile.bytes) std::abort();
}

void read_blob(Chunk blob) {
  const uint64_t header = blob.size() >= 16 ? load<uint64_t>(&blob[8]) : 0;
  if (header >= 8 && header <= blob.size())
    store(&blob[header - 8], checksum(ConstBytes(blob).first(header - 8)));
  TensorView tensor = describe_blob(blob);
  Chunk values(byte_size(tensor.dtype, tensor.shape));
  // A chunk and its entry take 28 bytes or more.
  if (values.size() > blob.size() / 28 * kMaxTileBytes) std::abort();
  tensor.data = values.data();
  decompress(blob, tensor, 1);
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static const std::vector<Seed> seeds = make_seeds();
  static const std::vector<std::string> sets = instruction_sets();
  if (size < 2) return 0;
  const Seed& seed = seeds[data[0] % seeds.size()];
  const InstructionSet chosen(sets[data[1] / 4 % sets.size()]);
  const ConstBytes rest = std::as_bytes(std::span(data, size)).subspan(2);
  try {
    switch (data[1] % 4) {
      case 0:
        read_blob(edit(seed.blob, rest));
        break;
      case 1:
        read_chunk({rest.begin(), rest.end()}, seed.tile);
        break;
      default:
        read_chunk(edit(seed.chunk, rest), seed.tile);
    }
  } catch (const Error&) {
    return 0;
  }
  return 0;
}

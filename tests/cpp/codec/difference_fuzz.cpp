// Edits valid differences and their bases, and repairs the stored checksum so that the edits reach the
// parser. Decoding must fail or give the original values. Edits to a tile must survive a round trip.
#include <cstdlib>

#include "codec/differences.h"

namespace {

using namespace tidemill;
using namespace tidemill::codec;
using namespace tidemill::codec::testing;

struct Seed {
  TilePair pair;
  Chunk chunk;
};

std::vector<Seed> make_seeds() {
  std::vector<Seed> seeds;
  for (uint64_t i = 0; i < 77; ++i) {
    const TilePair pair =
        i == 0 ? make_pair(make_tile(Kind::kPlain, {DType::kBFloat16, 30, 1000}), Change::kScattered)
               : random_pair(i, 2'000);
    seeds.push_back({pair, encode_difference(pair)});
  }
  return seeds;
}

// Whether the chunk decodes, in which case it must give the pair's tile.
bool read(Chunk chunk, const TilePair& pair) {
  reseal(chunk);
  TestTile restored = pair.tile.blank();
  try {
    DifferenceDecoder().decode(chunk, restored.shape, pair.base_bytes(), restored.bytes.data(),
                               restored.stride);
  } catch (const Error&) {
    return false;
  }
  for (size_t row = 0; row < restored.shape.rows; ++row) {
    const size_t at = row * restored.stride;
    if (std::memcmp(&restored.bytes[at], &pair.tile.bytes[at], restored.shape.row_bytes()) != 0) std::abort();
  }
  return true;
}

void overwrite(Chunk& bytes, ConstBytes edits) {
  const size_t size = bytes.size();
  bytes = edit(bytes, edits);
  bytes.resize(size);
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static const std::vector<Seed> seeds = make_seeds();
  static const std::vector<std::string> sets = instruction_sets();
  if (size < 2) return 0;
  auto [pair, chunk] = seeds[data[0] % seeds.size()];
  const InstructionSet chosen(sets[data[1] / 4 % sets.size()]);
  const ConstBytes rest = std::as_bytes(std::span(data, size)).subspan(2);
  switch (data[1] % 4) {
    case 0:
      overwrite(pair.base.bytes, rest);
      read(chunk, pair);
      break;
    case 1:
      overwrite(pair.tile.bytes, rest);
      chunk = encode_difference(pair);
      if (!chunk.empty() && !read(chunk, pair)) std::abort();
      break;
    default:
      read(edit(chunk, rest), pair);
  }
  return 0;
}

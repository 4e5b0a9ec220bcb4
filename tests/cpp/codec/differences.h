// Seeded pairs of a tile and its base, for the tests and the fuzzer of differences.
#pragma once

#include "codec/difference.h"
#include "codec/tiles.h"

namespace tidemill::codec::testing {

enum class Change : uint8_t { kNone, kFewWords, kScattered, kOneRow, kDrift, kDriftAndJumps, kUnrelated };
inline constexpr uint32_t kChanges = 7;

struct TilePair {
  TestTile base;
  TestTile tile;

  TileBytes base_bytes() const { return {base.bytes.data(), base.stride}; }
};

inline uint64_t changed_value(Change change, uint64_t value, Position at, uint64_t noise) {
  const uint64_t drifted = value + (noise >> 60 >> noise % 4) - 3;
  switch (change) {
    case Change::kNone:
      return value;
    case Change::kFewWords:
      return noise % 1999 == 0 ? ~value : value;
    case Change::kScattered:
      return noise % 151 == 0 ? drifted : value;
    case Change::kOneRow:
      return at.row == 1 ? drifted : value;
    case Change::kDrift:
      return drifted;
    case Change::kDriftAndJumps:
      return noise % 23 == 0 ? value ^ mix(noise) >> (noise >> 8) % 64 : drifted;
    default:
      return mix(noise);
  }
}

// The tile has `gap` bytes between its rows, whatever the base has.
inline TilePair make_pair(const TestTile& base, Change change, size_t gap = 0) {
  TestTile tile = make_tile(Kind::kConstant, base.shape, gap);
  const Grid grid = grid_of(base.shape);
  for (uint32_t row = 0; row < grid.rows; ++row) {
    for (uint32_t col = 0; col < grid.cols; ++col) {
      const uint64_t old = load_word(&base.bytes[row * base.stride + col * grid.width], grid.width);
      const uint64_t value = changed_value(change, old, {row, col}, checksum_term(77, row * grid.cols + col));
      std::memcpy(&tile.bytes[row * tile.stride + col * grid.width], &value, grid.width);
    }
  }
  return {base, tile};
}

inline TilePair random_pair(uint64_t seed, uint32_t values) {
  return make_pair(random_tile(seed, values), static_cast<Change>(seed % kChanges), seed / 2 % 2 * 3);
}

// Empty if the encoder declines.
inline Chunk encode_difference(DifferenceEncoder& encoder, const TilePair& pair, size_t limit = SIZE_MAX) {
  Chunk room(pair.tile.shape.bytes() + kMaxChunkOverhead, std::byte{0xCC});
  const auto size = encoder.encode(pair.tile.shape, {pair.tile.bytes.data(), pair.tile.stride},
                                   pair.base_bytes(), limit, room);
  return {room.data(), room.data() + size.value_or(0)};
}

inline Chunk encode_difference(const TilePair& pair, size_t limit = SIZE_MAX) {
  DifferenceEncoder encoder;
  return encode_difference(encoder, pair, limit);
}

}  // namespace tidemill::codec::testing

// Seeded tiles of every kind that the codec treats differently, for its tests and its fuzzer.
#pragma once

#include <algorithm>
#include <cstring>
#include <random>
#include <string>
#include <vector>

#include "codec/blob.h"
#include "codec/elements.h"
#include "codec/envelope.h"
#include "tidemill/error.h"

namespace tidemill::codec::testing {

using Chunk = std::vector<std::byte>;

enum class Kind : uint8_t {
  kPlain,
  kScaled,
  kPositive,
  kZeroRows,
  kSparse,
  kWild,
  kShortMantissa,
  kRepeats,
  kNoise,
  kConstant
};
inline constexpr uint32_t kKinds = 10;

struct TestTile {
  ChunkShape shape;
  size_t stride;
  // Ends with the last row, so that a sanitizer sees any access past it.
  std::vector<std::byte> bytes;

  TileView view() { return {shape, bytes.data(), stride}; }

  // The same gaps between rows, and other values in them.
  TestTile blank() const {
    TestTile other = *this;
    for (size_t row = 0; row < shape.rows; ++row)
      std::memset(&other.bytes[row * stride], 0x5A, shape.row_bytes());
    return other;
  }
};

inline uint64_t make_value(Kind kind, Grid grid, FloatLayout layout, Position at, uint64_t noise) {
  if (kind == Kind::kConstant) return 0x3F80'1234'0000'00C5;
  if (kind == Kind::kRepeats) return mix(at.col % 24 + 1);
  if (kind == Kind::kNoise || (kind == Kind::kWild && noise % 37 == 0)) return mix(noise);
  if ((kind == Kind::kZeroRows && mix(at.row + 1) % 3 == 0) || (kind == Kind::kSparse && noise % 3 == 0))
    return 0;
  // Geometric, as exponents are.
  const uint64_t drop = std::countr_zero(noise >> 8 | 1 << 11);
  if (!layout.is_float()) return mix(noise) >> (64 - 5 * grid.width) >> drop;

  const uint32_t shift = layout.exponent_shift + 16 * (grid.limbs() - 1);
  const uint64_t scale = kind == Kind::kPlain ? 0 : mix(at.row + 9) % 4 + mix(at.col + 99) % 4;
  const uint64_t exponent =
      (1 << (layout.exponent_bits - 1)) + scale - (kind == Kind::kPositive ? drop / 4 : drop);
  uint64_t mantissa = mix(noise) % (uint64_t{1} << shift);
  if (kind == Kind::kShortMantissa) mantissa &= ~uint64_t{0} << shift * 2 / 3;
  return (kind == Kind::kPositive ? 0 : noise >> 63 << (8 * grid.width - 1)) | exponent << shift | mantissa;
}

inline TestTile make_tile(Kind kind, ChunkShape shape, size_t gap = 0, uint64_t seed = 0) {
  const Grid grid = grid_of(shape);
  const FloatLayout layout = float_layout(shape.dtype);
  TestTile tile{shape, shape.row_bytes() + gap, {}};
  tile.bytes.resize((shape.rows - 1) * tile.stride + shape.row_bytes(), std::byte{0xEE});
  for (uint32_t row = 0; row < grid.rows; ++row) {
    for (uint32_t col = 0; col < grid.cols; ++col) {
      const uint64_t value =
          make_value(kind, grid, layout, {row, col}, checksum_term(seed, row * grid.cols + col));
      std::memcpy(&tile.bytes[row * tile.stride + col * grid.width], &value, grid.width);
    }
  }
  return tile;
}

// Consecutive seeds pass through every kind of every dtype below, in shapes of up to about `values`.
inline TestTile random_tile(uint64_t seed, uint32_t values) {
  constexpr DType kTypes[] = {DType::kBFloat16, DType::kFloat32,   DType::kFloat16, DType::kFloat8E4M3FN,
                              DType::kFloat64,  DType::kComplex64, DType::kInt8,    DType::kFloat8E5M2,
                              DType::kInt64,    DType::kInt32,     DType::kUInt16};
  const DType dtype = kTypes[seed % std::size(kTypes)];
  std::mt19937_64 random(seed);
  const auto rows = static_cast<uint32_t>(1 + random() % (seed % 3 == 0 ? 4 : 100));
  const auto cols = static_cast<uint32_t>(1 + values / rows / 3 + random() % (1 + values / rows * 2 / 3));
  return make_tile(static_cast<Kind>(seed % kKinds), {dtype, rows, cols}, random() % 3 * element_size(dtype),
                   seed);
}

// A stretch of outliers that the encoder's sample misses, so that each costs the most that a value can.
inline TestTile burst_tile() {
  const TestTile calm = make_tile(Kind::kPlain, {DType::kBFloat16, 1, 1 << 15});
  TestTile tile = calm;
  for (uint32_t col = 5000; col < 7000; ++col) store<uint16_t>(&tile.bytes[2 * col], 0x7000 + col % 1024);
  const Survey survey{grid_of(tile.shape), {}, 1, 0};
  for (uint32_t i = 0; i < survey.samples(); ++i)
    std::memcpy(&tile.bytes[2 * survey.sample(i).col], &calm.bytes[2 * survey.sample(i).col], 2);
  return tile;
}

// Tiles for each path of the CUDA kernels, which choose by width, by alignment and by the length of a row.
inline std::vector<TestTile> kernel_path_tiles() {
  std::vector<TestTile> tiles;
  for (const DType dtype : {DType::kFloat8E5M2, DType::kBFloat16, DType::kFloat32, DType::kFloat64}) {
    // Rows of whole 16-byte vectors: long enough for runs of groups, with and without a map, and short.
    tiles.push_back(make_tile(Kind::kScaled, {dtype, 24, 400}, 16));
    tiles.push_back(make_tile(Kind::kZeroRows, {dtype, 24, 272}));
    tiles.push_back(make_tile(Kind::kSparse, {dtype, 130, 32}));
    // Rows aligned only as a value is, with many escapes; and rows longer than a block takes at once.
    tiles.push_back(make_tile(Kind::kWild, {dtype, 37, 301}));
    tiles.push_back(make_tile(Kind::kZeroRows, {dtype, 5, 4201}));
  }
  // Long rows of whole vectors, and a row that ends in most of one.
  tiles.push_back(make_tile(Kind::kPositive, {DType::kFloat16, 3, 8200}, 32));
  tiles.push_back(make_tile(Kind::kShortMantissa, {DType::kFloat32, 1, 2303}));
  tiles.push_back(burst_tile());
  return tiles;
}

// The largest tiles, shapes at and past the limits on rows and columns with terms, and the tiles above.
inline std::vector<TestTile> extreme_tiles() {
  std::vector<TestTile> tiles = kernel_path_tiles();
  tiles.insert(tiles.begin(), {make_tile(Kind::kScaled, {DType::kFloat32, 256, 1024}, 4096),
                               make_tile(Kind::kZeroRows, {DType::kBFloat16, 4096, 17}),
                               make_tile(Kind::kZeroRows, {DType::kFloat16, 4097, 3}, 2),
                               make_tile(Kind::kScaled, {DType::kBFloat16, 20, 4096}),
                               make_tile(Kind::kScaled, {DType::kBFloat16, 9, 4097}),
                               make_tile(Kind::kPlain, {DType::kUInt8, 5000, 1}, 1),
                               make_tile(Kind::kWild, {DType::kFloat64, 1, 8192 * 5 + 1}),
                               make_tile(Kind::kPlain, {DType::kBool, 1, 1})});
  return tiles;
}

// Noise, but for just the values that the encoder samples.
inline TestTile misleading_tile() {
  TestTile tile = make_tile(Kind::kNoise, {DType::kBFloat16, 1, 1 << 15});
  const Survey survey{grid_of(tile.shape), {}, 1, 0};
  for (uint32_t i = 0; i < survey.samples(); ++i)
    store<uint16_t>(&tile.bytes[2 * survey.sample(i).col], 0x3F80);
  return tile;
}

inline Chunk encode(const TestTile& tile, CodecOptions options = {}) {
  Chunk room(tile.shape.bytes() + kMaxChunkOverhead, std::byte{0xCC});
  const size_t size = Encoder(options).encode(tile.shape, tile.bytes.data(), tile.stride, room);
  return {room.data(), room.data() + size};
}

// Makes an edited chunk pass its first checksum, as if a faulty encoder had written it.
inline void reseal(Chunk& chunk) {
  if (chunk.size() >= kChunkHeaderBytes) store(chunk.data(), checksum(ConstBytes(chunk).subspan(8)));
}

// An edit that favours the header and the side data, followed by a reseal.
inline Chunk mangle(Chunk chunk, std::mt19937_64& random) {
  const size_t anywhere = 8 + random() % (chunk.size() - 8);
  const size_t in_header = std::min<size_t>(16 + random() % 20, chunk.size() - 1);
  switch (random() % 4) {
    case 0:
      chunk.resize(random() % 2 == 0 ? anywhere : chunk.size() + 2);
      break;
    case 1:
      chunk[in_header] ^= std::byte{1} << random() % 8;
      break;
    default:
      chunk[anywhere] ^= static_cast<std::byte>(1 + random() % 255);
  }
  reseal(chunk);
  chunk.shrink_to_fit();
  return chunk;
}

// Each edit is a 16-bit position and a byte; the last position cuts instead.
inline Chunk edit(Chunk bytes, ConstBytes edits) {
  for (; edits.size() >= 3 && !bytes.empty(); edits = edits.subspan(3)) {
    const auto position = load<uint16_t>(edits.data());
    if (position == 0xFFFF) {
      bytes.resize(bytes.size() * static_cast<size_t>(edits[2]) / 256);
    } else {
      bytes[position % bytes.size()] = edits[2];
    }
  }
  bytes.shrink_to_fit();
  return bytes;
}

class InstructionSet {
 public:
  explicit InstructionSet(const std::string& name) { use_instruction_set(name); }
  ~InstructionSet() { use_instruction_set(""); }
};

}  // namespace tidemill::codec::testing

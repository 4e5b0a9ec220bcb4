#include "codec/plain_floor.h"

#include "codec/elements.h"

namespace tidemill::codec {
namespace {

// The keys of trained tensors cost from two to five bits.
constexpr size_t kMostKeyBits = 5;

constexpr uint32_t kRows = 32;
constexpr uint32_t kRun = 8;
constexpr uint32_t kCols = 8 * kRun;
using Keys = std::array<std::array<int, kCols>, kRows>;

// The same short runs of columns, in rows from all over the tile. Returns false if a key is zero: the plain
// coder leaves those out of its prediction, and they gather in ways that so small a sample misjudges.
bool sample_keys(Grid grid, TileBytes values, AnsHeader header, Keys& keys) {
  bool nonzero = true;
  for (uint32_t run = 0; run < kCols / kRun; ++run) {
    const uint32_t stretch = grid.cols / (kCols / kRun);
    const uint32_t first = run * stretch + scale(run * 0x9E3779B9, stretch - kRun + 1);
    for (uint32_t row = 0; row < kRows; ++row) {
      const uint32_t rows = grid.rows / kRows;
      const std::byte* head = values.data +
                              (row * grid.rows / kRows + scale(row * 0x9E3779B9, rows)) * values.stride +
                              first * grid.width + 2 * header.limb;
      for (uint32_t i = 0; i < kRun; ++i) {
        const uint32_t key = load<uint16_t>(head + i * grid.width) >> header.shift & header.key_mask();
        keys[row][run * kRun + i] = static_cast<int>(key);
        nonzero &= key != 0;
      }
    }
  }
  return nonzero;
}

// In units of 2^-16 bits a key. Keys that share a bin only make it lower.
uint64_t entropy(const Keys& keys) {
  std::array<uint32_t, 64> counts{};
  for (const auto& row : keys) {
    for (const int key : row) ++counts[static_cast<uint32_t>(key) % counts.size()];
  }
  uint64_t cost = 0;
  for (const uint32_t count : counts) {
    if (count != 0) cost += uint64_t{count} * (fixed_log2(kRows * kCols) - fixed_log2(count));
  }
  return cost / kRows / kCols;
}

// The best of the plain coder's predictions: none, by row, and by row and column. Terms that are fitted to
// the sample itself, and cost nothing to store, flatter it.
uint64_t key_cost(Keys& keys) {
  constexpr int kOffset = 1 << 15;
  uint64_t least = entropy(keys);
  std::array<uint32_t, kCols> col_sums{};
  for (auto& row : keys) {
    uint32_t sum = 0;
    for (const int key : row) sum += key;
    const auto mean = static_cast<int>(rounded_mean(sum, kCols));
    for (uint32_t col = 0; col < kCols; ++col) {
      row[col] += kOffset - mean;
      col_sums[col] += row[col];
    }
  }
  least = std::min(least, entropy(keys));
  for (auto& row : keys) {
    for (uint32_t col = 0; col < kCols; ++col)
      row[col] -= static_cast<int>(rounded_mean(col_sums[col], kRows));
  }
  return std::min(least, entropy(keys));
}

}  // namespace

// Unless zstd is tried, a float's sign and all but the top of its mantissa are stored as they are, wherever
// any value sets them. That much is certain. What the keys add is estimated, and an eighth is taken off for
// error.
size_t PlainFloor::find(ChunkShape shape, TileBytes values, size_t wanted) {
  const Grid grid = grid_of(shape);
  const FloatLayout layout = float_layout(shape.dtype);
  if (codec_ == Codec::kNone) return grid.bytes();
  if (codec_ == Codec::kZstd || !layout.is_float() || grid.bytes() < kMinAnsBytes || grid.width == 1)
    return 0;

  // The first values must show that the tile is not constant, and some of the bits that it uses.
  const size_t start = std::min(grid.row_bytes(), 256U);
  if (std::memcmp(values.data, values.data + grid.width, start - grid.width) == 0) return 0;
  const uint64_t used = best_kernels().digest({values.data, start}).used;
  const AnsHeader header = Survey{grid, layout, grid.rows, Survey::fold(used, grid.width)}.open(kFineKey, 0);
  const size_t plain_bits = count_ones(header.plain);
  if (wanted > grid.bytes() / grid.width * (plain_bits + kMostKeyBits) / 8) return 0;

  surveyor_.survey(grid, layout, {values.data, grid.row_bytes(), grid.rows, values.stride}, used);
  if (codec_ == Codec::kAuto && surveyor_.finds_repeats()) return 0;
  const size_t live_values = surveyor_.surveyed().values();
  const size_t certain = live_values * plain_bits / 8;
  Keys keys;
  if (certain > wanted || grid.rows < kRows || grid.cols < kCols || !sample_keys(grid, values, header, keys))
    return certain;
  return std::min<size_t>(grid.bytes(), certain + (live_values * key_cost(keys) * 7 / 8 >> 19));
}

}  // namespace tidemill::codec

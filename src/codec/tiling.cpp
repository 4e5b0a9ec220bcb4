#include "codec/tiling.h"

#include <algorithm>

#include "base/buffer.h"
#include "base/dtype.h"
#include "codec/format.h"

namespace tidemill::codec {
namespace {

// Each row and column of a tile stores a term of the prediction, so a tile should be neither narrow nor flat.
constexpr uint64_t kNarrowCols = 64;
constexpr uint64_t kWideCols = 1024;

// The size of the fewest even pieces of at most `limit`, a multiple of `grain` where that is possible.
uint64_t even_piece(uint64_t extent, uint64_t limit, uint64_t grain) {
  if (extent <= limit) return extent;
  if (limit < grain) return limit;
  limit -= limit % grain;
  return round_up(ceil_div(extent, ceil_div(extent, limit)), grain);
}

}  // namespace

Tiling Tiling::choose(DType dtype, std::span<const int64_t> shape) {
  const uint64_t elements = byte_size(dtype, shape) / element_size(dtype);
  if (elements == 0) return {};
  const uint64_t capacity = kMaxTileBytes / element_size(dtype);

  // Short trailing dimensions, such as a convolution's, join into one row.
  uint64_t cols = 1;
  size_t leading = shape.size();
  while (leading > 0 && cols < kNarrowCols) cols *= shape[--leading];
  // A long vector is often many tensors end to end, and row terms follow their changing scale.
  if (cols == elements && cols > capacity && cols % kWideCols == 0) cols = kWideCols;
  const uint64_t rows = elements / cols;

  const uint64_t widest = std::clamp<uint64_t>(capacity / rows, kWideCols, rows < 16 ? capacity : kMaxTerms);
  const uint64_t tile_cols = even_piece(cols, widest, 64);
  const uint64_t most_rows = std::min<uint64_t>(capacity / tile_cols, kMaxTerms);
  uint64_t tile_rows = even_piece(rows, most_rows, 1);
  if (leading > 1 && rows > most_rows) {
    // A stack of matrices, such as experts: each has its own column terms, so no tile should span two.
    const auto matrix_rows = static_cast<uint64_t>(shape[leading - 1]);
    const uint64_t fewest_rows = std::max<uint64_t>(most_rows / 8, 32);
    for (uint64_t height = std::min(most_rows, matrix_rows); height >= fewest_rows; --height) {
      if (matrix_rows % height != 0) continue;
      tile_rows = height;
      break;
    }
  }
  return {rows, cols, static_cast<uint32_t>(tile_rows), static_cast<uint32_t>(tile_cols)};
}

bool Tiling::fits(DType dtype, std::span<const int64_t> shape) const {
  const auto bytes = checked_byte_size(dtype, shape);
  if (!bytes) return false;
  const uint64_t elements = *bytes / element_size(dtype);
  if (elements == 0) return rows == 0 && cols == 0;
  return cols > 0 && elements % cols == 0 && rows == elements / cols && tile_rows > 0 && tile_rows <= rows &&
         tile_cols > 0 && tile_cols <= cols &&
         uint64_t{tile_rows} * tile_cols <= kMaxTileBytes / element_size(dtype);
}

uint64_t Tiling::count() const {
  if (rows == 0 || cols == 0) return 0;
  return ceil_div(rows, tile_rows) * ceil_div(cols, tile_cols);
}

Tile Tiling::tile(uint64_t index) const {
  const uint64_t across = ceil_div(cols, tile_cols);
  const uint64_t row = index / across * tile_rows;
  const uint64_t col = index % across * tile_cols;
  return {row, col, static_cast<uint32_t>(std::min<uint64_t>(tile_rows, rows - row)),
          static_cast<uint32_t>(std::min<uint64_t>(tile_cols, cols - col))};
}

}  // namespace tidemill::codec

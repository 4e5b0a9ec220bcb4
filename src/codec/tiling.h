// How a tensor is cut into independent chunks. The tensor is seen as one row-major matrix, and that is cut
// into a grid of tiles, numbered row by row. Files store the four numbers, so the choice is free to change.
#pragma once

#include <cstdint>
#include <span>

#include "tidemill/tensor.h"

namespace tidemill::codec {

// No tile holds more original bytes than this, in any file.
inline constexpr size_t kMaxTileBytes = size_t{1} << 20;

// In elements. A tile starts at element row * Tiling::cols + col of the tensor.
struct Tile {
  uint64_t row = 0;
  uint64_t col = 0;
  uint32_t rows = 0;
  uint32_t cols = 0;
};

struct Tiling {
  uint64_t rows = 0;
  uint64_t cols = 0;
  uint32_t tile_rows = 0;
  uint32_t tile_cols = 0;

  static Tiling choose(DType dtype, std::span<const int64_t> shape);

  // Whether numbers read from a file cover exactly such a tensor with tiles within the limit.
  bool fits(DType dtype, std::span<const int64_t> shape) const;

  // 0 for an empty tensor.
  uint64_t count() const;
  Tile tile(uint64_t index) const;

  bool operator==(const Tiling&) const = default;
};

}  // namespace tidemill::codec

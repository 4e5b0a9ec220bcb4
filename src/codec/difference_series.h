// A series of words, as difference_format.h describes it, and the order in which its groups are visited.
#pragma once

#include "codec/difference.h"
#include "codec/difference_kernels.h"
#include "codec/runs.h"

namespace tidemill::codec {

// The words run through the rows without a break. `Grid::width` is 1, 2 or 4.
struct Series {
  Grid grid;
  TileBytes values;
  TileBytes base;

  size_t count() const { return size_t{grid.rows} * grid.cols; }
  size_t groups() const { return ceil_div(count(), kGroupWords); }

  size_t offset(size_t stride, size_t position) const {
    return grid.rows == 1 ? position * grid.width
                          : position / grid.cols * stride + position % grid.cols * grid.width;
  }
  const std::byte* at(TileBytes side, size_t position) const {
    return side.data + offset(side.stride, position);
  }

  // `direction` is 1 or -1. The hardware's own prefetch stops at each page, and cannot guess the next row.
  Lookahead lookahead(ptrdiff_t direction) const {
    constexpr ptrdiff_t kBytes = 4096;
    if (grid.rows == 1) return {direction * kBytes, direction * kBytes};
    const ptrdiff_t rows = direction * static_cast<ptrdiff_t>(ceil_div(kBytes, grid.row_bytes()));
    return {rows * static_cast<ptrdiff_t>(values.stride), rows * static_cast<ptrdiff_t>(base.stride)};
  }

  // The whole groups that lie in one row, from this group onwards or from this group back.
  size_t groups_from(size_t group) const {
    return (grid.cols - group * kGroupWords % grid.cols) / kGroupWords;
  }
  size_t groups_up_to(size_t group) const {
    return groups_from(group) == 0 ? 0 : group * kGroupWords % grid.cols / kGroupWords + 1;
  }

  // Calls body(offset in the tile, offset in the group, bytes) for each row's part of a group.
  template <typename Body>
  void for_each_part(size_t stride, size_t group, const Body& body) const {
    const size_t first = group * kGroupWords;
    for_each_run(first, std::min<size_t>(kGroupWords, count() - first), grid.cols,
                 [&](size_t row, size_t col, size_t done, size_t length) {
                   body(row * stride + col * grid.width, done * grid.width, length * grid.width);
                 });
  }

  // Copies a group. The last one is padded with zeros.
  void gather(TileBytes side, size_t group, std::byte* to) const {
    if ((group + 1) * kGroupWords > count()) std::memset(to, 0, size_t{kGroupWords} * grid.width);
    for_each_part(side.stride, group, [&](size_t in_tile, size_t in_group, size_t bytes) {
      std::memcpy(to + in_group, side.data + in_tile, bytes);
    });
  }
};

using GroupBytes = std::array<std::byte, 4 * size_t{kGroupWords}>;

// Calls body(Word{}) with the unsigned type of this width.
template <typename Body>
auto with_word(uint32_t width, const Body& body) {
  if (width == 1) return body(uint8_t{});
  return width == 2 ? body(uint16_t{}) : body(uint32_t{});
}

// A tile's words. An 8-byte value is two, and rows that follow one another in memory are one.
inline Series series_of(Grid grid, TileBytes values, TileBytes base) {
  if (grid.width == 8) grid = {grid.rows, 2 * grid.cols, 4};
  if (values.stride == grid.row_bytes() && base.stride == grid.row_bytes())
    grid = {1, grid.rows * grid.cols, grid.width};
  return {grid, values, base};
}

}  // namespace tidemill::codec

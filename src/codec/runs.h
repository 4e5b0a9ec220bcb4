// Walks the values of an ANS chunk, which run through the live rows without a break.
#pragma once

#include <algorithm>
#include <cstddef>

namespace tidemill::codec {

// Calls body(row, col, offset, length) for each row's part of the `count` values that start at `first`.
// `offset` counts from `first`.
template <typename Body>
void for_each_run(size_t first, size_t count, size_t cols, const Body& body) {
  size_t row = first / cols;
  size_t col = first % cols;
  for (size_t offset = 0; offset < count; ++row, col = 0) {
    const size_t length = std::min(cols - col, count - offset);
    body(row, col, offset, length);
    offset += length;
  }
}

}  // namespace tidemill::codec

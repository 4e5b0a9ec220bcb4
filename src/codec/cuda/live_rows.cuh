// The packed copy of a tile, by live row. The encoder reads this, and the tile itself only once.
#pragma once

#include "codec/cuda/block.cuh"

namespace tidemill::codec::cuda {

struct LiveRows {
  std::byte* copy;
  Grid grid;
  // Null when every row is live.
  const uint16_t* live;

  __device__ std::byte* row(uint32_t index) const {
    return copy + (live != nullptr ? live[index] : index) * grid.row_bytes();
  }

  __device__ uint32_t key(Position value, const AnsHeader& header) const {
    std::byte* start = row(value.row);
    const uint32_t head = grid.width == 1 ? *at<uint8_t>(start, value.col)
                                          : *at<uint16_t>(start, value.col * grid.width + 2 * header.limb);
    return head >> header.shift & header.key_mask();
  }
};

}  // namespace tidemill::codec::cuda

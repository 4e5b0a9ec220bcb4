// An ANS chunk's side data, in shared memory: its header, its live rows, its terms and its table.
#pragma once

#include "codec/cuda/block.cuh"

namespace tidemill::codec::cuda {

struct Model {
  AnsHeader header;
  AnsLayout layout;
  // Where each limb's planes start, and then where the last's end.
  uint32_t plane_offsets[5];
  uint32_t live_rows;
  uint32_t row_map[kMaxTerms / 32];
  uint16_t live[kMaxTerms];
  // Absent terms are zeros, so that a prediction tests no flag. A tile too large to have terms reads those
  // zeros over and over, and a run of it may start at the last.
  uint16_t row_terms[kMaxTerms];
  int8_t col_terms[kMaxTerms + kRunValues];
  Starts starts;

  // One thread calls this.
  __device__ void lay_out(Grid grid) {
    layout = AnsLayout::of(grid, header, live_rows);
    for (uint32_t limb = 0; limb < 4; ++limb) plane_offsets[limb] = layout.plane(header, limb);
    plane_offsets[4] = layout.directory;
  }

  // Fills `live` and `live_rows` from `row_map`, between barriers.
  __device__ void list_live_rows(uint32_t rows) {
    __syncthreads();
    for (uint32_t word = warp(); word < pieces(rows, 32); word += kWarps) {
      uint32_t before = 0;
#pragma unroll 1
      for (uint32_t i = lane(); i < word; i += kLanes) before += __popc(row_map[i]);
      before = sum_over_warp(before);
      const uint32_t set = row_map[word];
      if ((set >> lane() & 1) != 0) live[before + rank_among(set)] = 32 * word + lane();
      if (32 * word + lane() == rows - 1) live_rows = before + __popc(set);
    }
    __syncthreads();
  }

  // The whole block calls this, once `header` is set.
  __device__ void clear_absent_terms(Grid grid) {
    const uint32_t rows = header.has(kHasRowTerms) ? 0 : lesser(grid.rows, kMaxTerms);
    const uint32_t cols = header.has(kHasColTerms) ? 0 : lesser(grid.cols, sizeof col_terms);
#pragma unroll 1
    for (uint32_t i = threadIdx.x; i < rows; i += kThreads) row_terms[i] = 0;
#pragma unroll 1
    for (uint32_t i = threadIdx.x; i < cols; i += kThreads) col_terms[i] = 0;
  }

  // For the value `further` columns on, within one run and one row. `base` is the header's, from a register.
  __device__ uint32_t predict(uint32_t base, Position value, uint32_t further = 0) const {
    const int8_t* from_column = &col_terms[value.col % kMaxTerms];
    return base + row_terms[value.row % kMaxTerms] + from_column[further];
  }

  __device__ uint32_t first_group(uint32_t stream) const {
    return stream * (layout.stream_values / kLanes);
  }
  __device__ uint32_t end_group(uint32_t stream) const {
    return lesser(first_group(stream + 1), layout.groups);
  }
};

}  // namespace tidemill::codec::cuda

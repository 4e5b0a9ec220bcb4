// Kernel::kDecode and Kernel::kCheck, for one job and one block. No field of the chunk is trusted.
#pragma once

#include "codec/chunk.h"
#include "codec/cuda/stream_decoder.cuh"
#include "codec/cuda/sweep.cuh"

namespace tidemill::codec::cuda {

struct DecodeMemory {
  Model model;
  Totals totals;
  Slot slots[kSlots];
  uint16_t rings[kWarps][kRingWords];
  bool table_is_valid;
};

__device__ inline void fill(Grid grid, Strided to, uint64_t value) {
  const Divider cols = Divider::by(grid.cols);
  with_value_type(grid.width, [&](auto type) {
#pragma unroll 1
    for (uint32_t i = threadIdx.x; i < grid.rows * grid.cols; i += kThreads) {
      const Position place = cols.split(i);
      *at<decltype(type)>(to.row(place.row), place.col * sizeof type) = value;
    }
  });
}

__device__ inline void clear_dead_rows(Grid grid, Strided to, const uint32_t* row_map) {
  const auto clear = [&](auto zero) {
    for (uint32_t row = warp(); row < grid.rows; row += kWarps) {
      if ((row_map[row / 32] >> row % 32 & 1) != 0) continue;
#pragma unroll 1
      for (uint32_t i = lane() * sizeof zero; i < grid.row_bytes(); i += kLanes * sizeof zero)
        *at<decltype(zero)>(to.row(row), i) = zero;
    }
  };
  if ((to.address_bits(grid.rows) | grid.row_bytes()) % kVectorBytes == 0)
    return clear(Vector<uint64_t, 2>{});
  with_value_type(grid.width, clear);
}

// Whether the side data is valid. Every thread gets the same answer.
__device__ inline bool read_model(std::byte* chunk, uint32_t size, Grid grid, DecodeMemory& memory) {
  Model& model = memory.model;
  if (size < kRowMapOffset) return false;
  const AnsHeader header = *at<AnsHeader>(chunk, kChunkHeaderBytes);
  if (!header.suits(grid) || size < planes_offset(grid, header)) return false;
  if (header.has(kHasRowMap)) {
    for (uint32_t i = threadIdx.x; i < pieces(grid.rows, 32); i += kThreads) {
      const uint32_t beyond = 32 - lesser(grid.rows - 32 * i, 32);
      model.row_map[i] = *at<uint32_t>(chunk, kRowMapOffset + 4 * i) << beyond >> beyond;
    }
    model.list_live_rows(grid.rows);
  }
  const AnsLayout& layout = model.layout;
  if (threadIdx.x == 0) {
    model.header = header;
    if (!header.has(kHasRowMap)) model.live_rows = grid.rows;
    model.lay_out(grid);
    memory.table_is_valid = size >= layout.streams &&
                            read_table(at<uint8_t>(chunk, layout.table), header.symbols(), model.starts);
  }
  __syncthreads();
  if (!memory.table_is_valid) return false;

  for (uint32_t symbol = warp(); symbol < header.symbols(); symbol += kWarps) {
#pragma unroll 1
    for (uint32_t slot = model.starts[symbol] + lane(); slot < model.starts[symbol + 1]; slot += kLanes) {
      memory.slots[slot] = Slot::of(model.starts, symbol, slot);
    }
  }
  for (uint32_t i = threadIdx.x; i < (layout.col_terms - layout.row_terms) / 2; i += kThreads) {
    model.row_terms[i] = *at<uint16_t>(chunk, layout.row_terms + 2 * i);
  }
  for (uint32_t i = threadIdx.x; i < layout.table - layout.col_terms; i += kThreads) {
    model.col_terms[i] = *at<int8_t>(chunk, layout.col_terms + i);
  }
  model.clear_absent_terms(grid);
  __syncthreads();
  return true;
}

__device__ inline bool read_ans(std::byte* chunk, uint32_t size, Grid grid, Strided to,
                                DecodeMemory& memory) {
  if (!read_model(chunk, size, grid, memory)) return false;
  const AnsLayout& layout = memory.model.layout;
  uint32_t end = layout.streams;
  uint32_t home = 0;
  uint32_t count = 0;
  for (uint32_t stream = 0; stream < layout.stream_count; ++stream) {
    const uint32_t words = *at<uint16_t>(chunk, layout.directory + 2 * stream);
    if (words < kStateWords) return false;
    home = stream == warp() ? end : home;
    count = stream == warp() ? words : count;
    end += 2 * words;
  }
  if (end != size) return false;

  if (memory.model.header.has(kHasRowMap)) clear_dead_rows(grid, to, memory.model.row_map);
  bool whole = true;
  if (common_warp() < layout.stream_count) {
    StreamReader reader(chunk + home, count, memory.rings[warp()], memory.slots, memory.model.header.window);
    with_value_type(grid.width,
                    [&](auto type) { decode_stream<decltype(type)>(reader, chunk, grid, to, memory.model); });
    whole = reader.is_finished();
  }
  return __syncthreads_and(whole) != 0;
}

__device__ inline bool decode_chunk(const Job& job, Strided to, DecodeMemory& memory) {
  const Grid grid = job.grid;
  const uint32_t size = job.chunk_bytes;
  if (size < kChunkHeaderBytes || size > grid.bytes() + kMaxChunkOverhead) return false;
  if (stored_checksum(job.chunk, size, memory.totals) != *at<uint64_t>(job.chunk, 0)) return false;
  const auto method = static_cast<Method>(job.chunk[8]);
  std::byte* payload = job.chunk + kChunkHeaderBytes;

  // Where the values are once decoded. The last sweep checks them, and moves them home if need be.
  Strided values = to;
  if (method == Method::kAns) {
    if (!read_ans(job.chunk, size, grid, to, memory)) return false;
  } else if (method == Method::kConstant && size == kChunkHeaderBytes + grid.width) {
    fill(grid, to, read_word(payload, grid.width));
  } else if (method == Method::kRaw && size == kChunkHeaderBytes + grid.bytes()) {
    values = {payload, grid.row_bytes()};
  } else if (method == Method::kZstd) {
    values = {job.spare, grid.row_bytes()};
  } else {
    return false;
  }
  sweep(values, grid.rows, grid.row_bytes(), values.data == to.data ? Strided{} : to, nullptr, memory.totals);
  return memory.totals.checksum >> 8 == *at<uint64_t>(job.chunk, 8) >> 8;
}

__device__ inline void decode_job(Job& job, bool only_check, DecodeMemory& memory) {
  const Strided to = only_check ? Strided{job.spare, job.grid.row_bytes()} : Strided{job.tile, job.stride};
  const bool intact = decode_chunk(job, to, memory);
  if (threadIdx.x == 0) job.intact = intact;
}

}  // namespace tidemill::codec::cuda

// Kernel::kEncode and Kernel::kAdoptFrame, for one job and one block.
#pragma once

#include "codec/cuda/statistics.cuh"

namespace tidemill::codec::cuda {

__device__ inline void write_side_data(const Model& model, std::byte* chunk) {
  const AnsLayout& layout = model.layout;
#pragma unroll 1
  for (uint32_t i = threadIdx.x; i < (layout.planes - kRowMapOffset) / 4; i += kThreads) {
    *at<uint32_t>(chunk, kRowMapOffset + 4 * i) = model.row_map[i];
  }
#pragma unroll 1
  for (uint32_t i = threadIdx.x; i < (layout.col_terms - layout.row_terms) / 2; i += kThreads) {
    *at<uint16_t>(chunk, layout.row_terms + 2 * i) = model.row_terms[i];
  }
#pragma unroll 1
  for (uint32_t i = threadIdx.x; i < layout.table - layout.col_terms; i += kThreads) {
    *at<int8_t>(chunk, layout.col_terms + i) = model.col_terms[i];
  }
  if (threadIdx.x != 0) return;
  *at<AnsHeader>(chunk, kChunkHeaderBytes) = model.header;
  for (uint32_t i = layout.table + model.header.symbols(); i < layout.streams; ++i) chunk[i] = std::byte{0};
  write_table(model.starts, model.header.symbols(), at<uint8_t>(chunk, layout.table));
}

// One warp's copy. The two places need not be aligned alike, so it moves single words, several at a time.
__device__ inline void move_stream(const uint16_t* from, uint32_t words, uint16_t* to) {
  constexpr uint32_t kAhead = 8;
  from += lane();
  to += lane();
#pragma unroll 1
  for (; words >= kAhead * kLanes; words -= kAhead * kLanes, from += kAhead * kLanes, to += kAhead * kLanes) {
    uint16_t taken[kAhead];
#pragma unroll
    for (uint32_t i = 0; i < kAhead; ++i) taken[i] = from[i * kLanes];
#pragma unroll
    for (uint32_t i = 0; i < kAhead; ++i) to[i * kLanes] = taken[i];
  }
#pragma unroll 1
  for (uint32_t i = 0; i + lane() < words; i += kLanes) to[i] = from[i];
}

// Writes the planes to the chunk and each stream to its slot, and ends with a barrier.
__device__ inline void write_streams(const Job& job, LiveRows rows, EncodeMemory& memory) {
  if (common_warp() < memory.model.layout.stream_count) {
    with_value_type(rows.grid.width, [&](auto type) {
      uint16_t* slot = at<uint16_t>(job.spare, 2 * common_warp() * slot_words(rows.grid));
      const uint32_t words =
          encode_stream<decltype(type)>(rows, job.chunk, slot, memory.model, memory.symbols);
      if (lane() == 0) memory.stream_words[warp()] = words;
    });
  }
  __syncthreads();
}

// Moves the streams from their slots to the chunk. Returns its size, or 0 if it would be no smaller than the
// tile.
__device__ inline uint32_t join_streams(const Job& job, const EncodeMemory& memory) {
  const AnsLayout& layout = memory.model.layout;
  const uint32_t capacity = slot_words(job.grid);
  uint32_t size = layout.streams;
  uint32_t home = 0;
  for (uint32_t stream = 0; stream < layout.stream_count; ++stream) {
    if (memory.stream_words[stream] > capacity) return 0;
    if (stream == warp()) home = size;
    size += 2 * memory.stream_words[stream];
  }
  if (size >= job.grid.bytes()) return 0;
  if (warp() < layout.stream_count) {
    const uint32_t words = memory.stream_words[warp()];
    if (lane() == 0) *at<uint16_t>(job.chunk, layout.directory + 2 * warp()) = words;
    move_stream(at<uint16_t>(job.spare, 2 * ((warp() + 1) * capacity - words)), words,
                at<uint16_t>(job.chunk, home));
  }
  return size;
}

// The original checksum is in place already.
__device__ inline void seal(Job& job, Method method, uint32_t size, Totals& totals) {
  if (threadIdx.x == 0) job.chunk[8] = static_cast<std::byte>(method);
  const uint64_t stored = stored_checksum(job.chunk, size, totals);
  if (threadIdx.x != 0) return;
  *at<uint64_t>(job.chunk, 0) = stored;
  job.chunk_bytes = size;
}

__device__ inline void store_payload(Job& job, Method method, std::byte* from, uint32_t bytes,
                                     Totals& totals) {
  copy_bytes(from, bytes, job.chunk + kChunkHeaderBytes, totals);
  seal(job, method, kChunkHeaderBytes + bytes, totals);
}

__device__ inline void encode_job(Job& job, EncodeMemory& memory) {
  const Grid grid = job.grid;
  memory.clear();
  sweep({job.tile, job.stride}, grid.rows, grid.row_bytes(), {job.copy, grid.row_bytes()},
        grid.rows <= kMaxTerms ? memory.nonzero_rows : nullptr, memory.totals);
  if (threadIdx.x == 0) job.checksum = memory.totals.checksum;
  if (job.only_checksum) return;
  if (threadIdx.x == 0) *at<uint64_t>(job.chunk, 8) = memory.totals.checksum;
  const uint64_t used = Survey::fold(memory.totals.ones, grid.width);
  const bool automatic = job.codec == Codec::kAuto;
  const bool modelled = automatic || job.codec == Codec::kAns;
  const bool constant = modelled && (used & Survey::fold(memory.totals.zeros, grid.width)) == 0;
  const bool wants_zstd =
      job.codec == Codec::kZstd || (automatic && !constant && always_try_zstd(grid, job.layout));
  if (threadIdx.x == 0) job.wants_zstd = wants_zstd;
  if (wants_zstd && !job.has_nvcomp) return;
  if (constant) return store_payload(job, Method::kConstant, job.copy, grid.width, memory.totals);

  if (modelled && grid.bytes() >= kMinAnsBytes) {
    const Survey survey{grid, job.layout, map_rows(grid.rows, memory), used};
    const LiveRows rows{job.copy, grid, survey.live_rows < grid.rows ? memory.model.live : nullptr};
    if (automatic && finds_repeats(survey, rows, memory)) {
      // The host tries both zstd and ANS on such a tile, and keeps the smaller.
      if (threadIdx.x == 0) job.wants_zstd = true;
      return;
    }
    find_terms(survey, rows, memory.model, memory.sampled_rows);
    if (choose_model(survey, rows, memory)) {
      write_side_data(memory.model, job.chunk);
      write_streams(job, rows, memory);
      const uint32_t size = join_streams(job, memory);
      if (size != 0) return seal(job, Method::kAns, size, memory.totals);
    }
  }
  store_payload(job, Method::kRaw, job.copy, job.grid.bytes(), memory.totals);
}

__device__ inline void adopt_frame(Job& job, Totals& totals) {
  if (job.frame_bytes != 0) store_payload(job, Method::kZstd, job.spare, job.frame_bytes, totals);
}

}  // namespace tidemill::codec::cuda

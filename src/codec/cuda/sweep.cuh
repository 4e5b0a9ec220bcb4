// One pass of a whole block over rows of bytes: their checksum, which bits occur, and optionally a copy.
#pragma once

#include "codec/cuda/block.cuh"

namespace tidemill::codec::cuda {

struct Totals {
  unsigned long long checksum;
  // The OR of all words, and of their complements.
  unsigned long long ones;
  unsigned long long zeros;
};

struct Strided {
  std::byte* data;
  uint64_t stride;

  __device__ std::byte* word(Position at) const { return data + at.row * stride + 8 * at.col; }
};

__device__ inline bool is_whole_word(const std::byte* address, uint32_t available) {
  return available >= 8 && reinterpret_cast<uintptr_t>(address) % 8 == 0;
}

__device__ inline uint64_t read_word(const std::byte* from, uint32_t available) {
  if (is_whole_word(from, available)) return *reinterpret_cast<const uint64_t*>(from);
  uint64_t word = 0;
#pragma unroll 1
  for (uint32_t i = 0; i < lesser(available, 8); ++i) word |= static_cast<uint64_t>(from[i]) << 8 * i;
  return word;
}

__device__ inline void write_word(std::byte* to, uint32_t available, uint64_t word) {
  if (is_whole_word(to, available)) {
    *reinterpret_cast<uint64_t*>(to) = word;
    return;
  }
#pragma unroll 1
  for (uint32_t i = 0; i < lesser(available, 8); ++i) to[i] = static_cast<std::byte>(word >> 8 * i);
}

// Reads each byte once. `to.data` and `nonzero_rows` may be null; the latter is only ever set. There are
// barriers before and after, and `totals` holds until the next sweep. Out of line, to keep the kernels small.
__device__ inline __attribute__((noinline)) void sweep(Strided from, uint32_t rows, uint32_t row_bytes,
                                                       Strided to, uint8_t* nonzero_rows, Totals& totals) {
  __syncthreads();
  if (threadIdx.x == 0) totals = {mix(uint64_t{rows} * row_bytes), 0, 0};
  __syncthreads();
  const Divider row_words = Divider::by(pieces(row_bytes, 8));
  const uint32_t count = rows * row_words.divisor;
  Totals mine{};
  // Several loads are in flight before the first is used.
  constexpr uint32_t kAhead = 4;
  for (uint32_t first = threadIdx.x; first < count; first += kAhead * kThreads) {
    Position places[kAhead];
    uint64_t words[kAhead];
#pragma unroll
    for (uint32_t i = 0; i < kAhead; ++i) {
      places[i] = row_words.split(first + i * kThreads);
      words[i] = places[i].row < rows ? read_word(from.word(places[i]), row_bytes - 8 * places[i].col) : 0;
    }
#pragma unroll
    for (uint32_t i = 0; i < kAhead; ++i) {
      if (places[i].row >= rows) continue;
      const uint32_t available = row_bytes - 8 * places[i].col;
      mine.checksum += checksum_term(words[i], first + i * kThreads);
      mine.ones |= words[i];
      mine.zeros |= available >= 8 ? ~words[i] : ~words[i] & ((uint64_t{1} << 8 * available) - 1);
      if (to.data != nullptr) write_word(to.word(places[i]), available, words[i]);
      if (nonzero_rows != nullptr && words[i] != 0) nonzero_rows[places[i].row] = 1;
    }
  }
  if (kLanes * common_warp() < count) {
    for (uint32_t distance = 16; distance > 0; distance /= 2) {
      mine.checksum += __shfl_xor_sync(kAllLanes, mine.checksum, distance);
      mine.ones |= __shfl_xor_sync(kAllLanes, mine.ones, distance);
      mine.zeros |= __shfl_xor_sync(kAllLanes, mine.zeros, distance);
    }
    if (lane() == 0) {
      atomicAdd(&totals.checksum, mine.checksum);
      atomicOr(&totals.ones, mine.ones);
      atomicOr(&totals.zeros, mine.zeros);
    }
  }
  __syncthreads();
}

__device__ inline void copy_bytes(std::byte* from, uint32_t bytes, std::byte* to, Totals& totals) {
  sweep({from, 0}, 1, bytes, {to, 0}, nullptr, totals);
}

__device__ inline uint64_t stored_checksum(std::byte* chunk, uint32_t bytes, Totals& totals) {
  copy_bytes(chunk + 8, bytes - 8, nullptr, totals);
  return totals.checksum;
}

}  // namespace tidemill::codec::cuda

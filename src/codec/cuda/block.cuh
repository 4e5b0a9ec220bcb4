// What the kernels share. One block codes one chunk, and each of its warps one stream.
//
// These headers also compile as plain C++ under the tests' emulation, so they keep to a few intrinsics. Lanes
// are never assumed to move together: they exchange data only through full-mask *_sync calls and barriers.
#pragma once

#include "codec/batch/job.h"

namespace tidemill::codec::cuda {

inline constexpr uint32_t kWarps = kMaxStreams;
inline constexpr uint32_t kThreads = kBlockThreads;
inline constexpr uint32_t kAllLanes = 0xFFFFFFFF;

__device__ inline uint32_t lane() {
  return threadIdx.x % kLanes;
}

__device__ inline uint32_t warp() {
  return threadIdx.x / kLanes;
}

// The same, in a form that the compiler knows the lanes agree on, so that it branches and counts once for the
// warp and keeps such numbers out of the lanes' registers. The whole warp must call it.
__device__ inline uint32_t common_warp() {
  return __shfl_sync(kAllLanes, warp(), 0);
}

// The whole warp must call it. Turing has no instruction for this.
__device__ inline uint32_t sum_over_warp(uint32_t value) {
#pragma unroll
  for (uint32_t distance = 16; distance > 0; distance /= 2)
    value += __shfl_xor_sync(kAllLanes, value, distance);
  return value;
}

// How many of `lanes` come before this one.
__device__ inline uint32_t rank_among(uint32_t lanes) {
  return __popc(lanes & ((1U << lane()) - 1));
}

template <typename T>
__device__ inline T* at(std::byte* base, size_t offset) {
  return reinterpret_cast<T*>(base + offset);
}

// Division of numbers below 2^31, by a multiplication that is exact or one too low.
struct Divider {
  uint32_t divisor;
  uint32_t reciprocal;

  __device__ static Divider by(uint32_t divisor) { return {divisor, 0xFFFFFFFF / divisor}; }

  // The quotient as `row` and the remainder as `col`.
  __device__ Position split(uint32_t number) const {
    const uint32_t quotient = __umulhi(number, reciprocal);
    const uint32_t remainder = number - quotient * divisor;
    return remainder < divisor ? Position{quotient, remainder} : Position{quotient + 1, remainder - divisor};
  }
};

// Bit b of lane l becomes bit l of lane b. That turns two groups' limbs into all their bit planes, and back.
__device__ inline uint32_t transpose(uint32_t bits) {
#pragma unroll
  for (uint32_t distance = 16; distance > 0; distance /= 2) {
    const uint32_t low_bits = 0xFFFFFFFF / ((1U << distance) + 1);
    const bool upper = (lane() & distance) != 0;
    const uint32_t other = __shfl_xor_sync(kAllLanes, bits, distance);
    const uint32_t moved = __funnelshift_l(other, other, upper ? 32 - distance : distance);
    const uint32_t kept = upper ? ~low_bits : low_bits;
    bits = (bits & kept) | (moved & ~kept);
  }
  return bits;
}

// After a transposition, the word that this lane holds among the planes of two groups, or -1.
__device__ inline int plane_word(uint32_t plain, bool has_second_group) {
  const uint32_t planes = has_second_group ? plain | plain << 16 : plain;
  return (planes >> lane() & 1) != 0 ? static_cast<int>(rank_among(planes)) : -1;
}

// Calls body(T()) with the unsigned type of `width` bytes.
template <typename Body>
__device__ inline void with_value_type(uint32_t width, const Body& body) {
  if (width == 1) return body(uint8_t{});
  if (width == 2) return body(uint16_t{});
  if (width == 4) return body(uint32_t{});
  body(uint64_t{});
}

// An ANS chunk's side data, in shared memory.
struct Model {
  AnsHeader header;
  AnsLayout layout;
  uint32_t plane_offsets[4];
  uint32_t live_rows;
  uint32_t row_map[kMaxTerms / 32];
  uint16_t live[kMaxTerms];
  uint16_t row_terms[kMaxTerms];
  int8_t col_terms[kMaxTerms];
  Starts starts;

  // One thread calls this.
  __device__ void lay_out(Grid grid) {
    layout = AnsLayout::of(grid, header, live_rows);
    for (uint32_t limb = 0; limb < 4; ++limb) plane_offsets[limb] = layout.plane(header, limb);
  }

  // Fills `live` and `live_rows` from `row_map`, between barriers.
  __device__ void list_live_rows(uint32_t rows) {
    __syncthreads();
    for (uint32_t word = warp(); word < pieces(rows, 32); word += kWarps) {
      uint32_t before = 0;
      for (uint32_t i = lane(); i < word; i += kLanes) before += __popc(row_map[i]);
      before = sum_over_warp(before);
      const uint32_t set = row_map[word];
      if ((set >> lane() & 1) != 0) live[before + rank_among(set)] = 32 * word + lane();
      if (32 * word + lane() == rows - 1) live_rows = before + __popc(set);
    }
    __syncthreads();
  }

  __device__ uint32_t predict(const AnsHeader& chosen, Position value) const {
    return chosen.base + (chosen.has(kHasRowTerms) ? row_terms[value.row] : 0) +
           (chosen.has(kHasColTerms) ? col_terms[value.col] : 0);
  }

  __device__ uint32_t first_group(uint32_t stream) const { return stream * (layout.stream_values / kLanes); }
  __device__ uint32_t end_group(uint32_t stream) const {
    return lesser(first_group(stream + 1), layout.groups);
  }
};

}  // namespace tidemill::codec::cuda

// What the kernels share. One block codes one chunk, and each of its warps one stream.
//
// These headers also compile as plain C++ under the tests' emulation, so they keep to a few intrinsics. Lanes
// are never assumed to move together: they exchange data only through full-mask *_sync calls and barriers.
#pragma once

#include <type_traits>

#include "codec/batch/job.h"

namespace tidemill::codec::cuda {

inline constexpr uint32_t kWarps = kMaxStreams;
inline constexpr uint32_t kThreads = kBlockThreads;
inline constexpr uint32_t kAllLanes = 0xFFFFFFFF;

// A warp takes its stream a run of groups at a time. A run's groups share the work on their planes, and
// where a run lies within one row, their addresses and terms are at fixed distances from the first's.
inline constexpr uint32_t kRunGroups = 4;
inline constexpr uint32_t kRunValues = kRunGroups * kLanes;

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

// A place in global memory. Told so, the compiler may move accesses to shared memory past accesses to it.
template <typename T>
__device__ inline T* at(std::byte* base, size_t offset) {
  __builtin_assume(__isGlobal(base));
  return reinterpret_cast<T*>(base + offset);
}

// Neighbours in memory that one instruction loads or stores.
template <typename T, uint32_t kCount>
struct alignas(sizeof(T) * kCount) Vector {
  T values[kCount];
};

// The most that one instruction loads or stores.
inline constexpr uint32_t kVectorBytes = 16;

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

// A value of type T in registers. A narrower type would be masked before each use.
template <typename T>
using Held = std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>;

// Calls body(T()) with the unsigned type of `width` bytes.
template <typename Body>
__device__ inline void with_value_type(uint32_t width, const Body& body) {
  if (width == 1) return body(uint8_t{});
  if (width == 2) return body(uint16_t{});
  if (width == 4) return body(uint32_t{});
  body(uint64_t{});
}

}  // namespace tidemill::codec::cuda

// Just enough of CUDA to run the codec's kernels, unchanged, on the CPU. Each thread of a block is a fiber
// that runs alone until its next *_sync call or barrier. That is the loosest schedule that CUDA allows, so
// code that relies on lanes moving together, or lacks a barrier, computes something else here.
#pragma once

#include <cstdint>
#include <functional>
#include <utility>

// NOLINTBEGIN(bugprone-macro-parentheses)
#define __device__
#define __global__
#define __shared__ static
#define __launch_bounds__(...)
#define __builtin_assume(...)
// NOLINTEND(bugprone-macro-parentheses)

namespace emulation {

struct Index {
  uint32_t x;
};

// Runs `kernel` on each thread of each block. `backwards` gives the last thread the first turn. Throws
// std::logic_error if threads wait for each other at different calls, or for one that has left.
void launch(uint32_t blocks, uint32_t threads, bool backwards, const std::function<void()>& kernel);

enum class Meeting : uint8_t { kBallot, kShuffle, kWarp, kBlock };

// Waits for the warp, and returns what each lane brought.
const uint64_t* meet_warp(uint32_t mask, Meeting meeting, uint64_t value);
// Waits for the block, and returns whether every thread brought true.
bool meet_block(bool value);

}  // namespace emulation

inline emulation::Index threadIdx;
inline emulation::Index blockIdx;

inline void __syncthreads() {
  emulation::meet_block(true);
}

inline int __syncthreads_and(int predicate) {
  return emulation::meet_block(predicate != 0);
}

inline void __syncwarp(uint32_t mask = 0xFFFFFFFF) {
  emulation::meet_warp(mask, emulation::Meeting::kWarp, 0);
}

// The sum of what the lanes brought follows their own values.
inline uint32_t __ballot_sync(uint32_t mask, int predicate) {
  return emulation::meet_warp(mask, emulation::Meeting::kBallot,
                              uint64_t{predicate != 0} << threadIdx.x % 32)[32];
}

inline int __any_sync(uint32_t mask, int predicate) {
  return __ballot_sync(mask, predicate) != 0;
}

template <typename T>
T __shfl_sync(uint32_t mask, T value, uint32_t lane) {
  return static_cast<T>(emulation::meet_warp(mask, emulation::Meeting::kShuffle, value)[lane % 32]);
}

template <typename T>
T __shfl_xor_sync(uint32_t mask, T value, uint32_t distance) {
  return __shfl_sync(mask, value, threadIdx.x ^ distance);
}

inline int __popc(uint32_t bits) {
  return __builtin_popcount(bits);
}

inline uint32_t __umulhi(uint32_t a, uint32_t b) {
  return uint64_t{a} * b >> 32;
}

inline uint32_t __funnelshift_l(uint32_t low, uint32_t high, uint32_t shift) {
  return (uint64_t{high} << 32 | low) << shift % 32 >> 32;
}

inline uint32_t __funnelshift_r(uint32_t low, uint32_t high, uint32_t shift) {
  return (uint64_t{high} << 32 | low) >> shift % 32;
}

// Each hexadecimal digit of `selector` picks one of the eight bytes.
inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t result = 0;
  for (uint32_t i = 0; i < 4; ++i)
    result |= ((uint64_t{high} << 32 | low) >> 8 * (selector >> 4 * i & 7) & 0xFF) << 8 * i;
  return result;
}

template <typename T>
T atomicAdd(T* address, T value) {
  return std::exchange(*address, *address + value);
}

template <typename T>
T atomicOr(T* address, T value) {
  return std::exchange(*address, *address | value);
}

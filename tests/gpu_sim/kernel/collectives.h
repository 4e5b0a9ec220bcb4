// PTX's instructions that span a warp, named after their opcodes and defined as in the PTX ISA.
#pragma once

#include "kernel/arithmetic.h"
#include "kernel/thread.h"

namespace gpu_sim::ptx {

struct Shuffled {
  u32 value;
  bool in_range;
};

enum ShuffleMode { shfl_up, shfl_down, shfl_bfly, shfl_idx };

// `bounds` holds the clamp in bits 0-4, and the mask of the lane's segment in bits 8-12.
template <ShuffleMode kMode>
Shuffled shfl(Thread& thread, u32 opcode, u32 value, u32 selector, u32 bounds, u32 mask) {
  const int lane = thread.lane;
  const int step = selector & 31;
  const int segment = bounds >> 8 & 31;
  const int limit = (lane & segment) | (bounds & 31 & ~segment);
  const int source = kMode == shfl_up     ? lane - step
                     : kMode == shfl_down ? lane + step
                     : kMode == shfl_bfly ? lane ^ step
                                          : (lane & segment) | (step & ~segment);
  const bool in_range = kMode == shfl_up ? source >= limit : source <= limit;
  const WarpExchange& exchange = meet_warp(opcode, mask, value);
  if (!in_range) return {value, false};
  // Reading a lane outside the mask is allowed, but what it gives is undefined.
  return {(mask >> source & 1) != 0 ? u32(exchange.values[source]) : 0xDEADBEEF, true};
}

inline u32 vote_ballot(u32 opcode, bool vote, u32 mask) {
  return meet_warp(opcode, mask, vote).nonzero & mask;
}

inline bool vote_any(u32 opcode, bool vote, u32 mask) {
  return vote_ballot(opcode, vote, mask) != 0;
}

inline bool vote_all(u32 opcode, bool vote, u32 mask) {
  return vote_ballot(opcode, vote, mask) == mask;
}

inline bool vote_uni(u32 opcode, bool vote, u32 mask) {
  const u32 ballot = vote_ballot(opcode, vote, mask);
  return ballot == 0 || ballot == mask;
}

inline u32 match_any(u32 opcode, u64 value, u32 mask) {
  const WarpExchange& exchange = meet_warp(opcode, mask, value);
  u32 equal = 0;
  for (u32 lane = 0; lane < kWarpSize; ++lane) equal |= u32{exchange.values[lane] == value} << lane;
  return equal & mask;
}

template <typename T, typename Combine>
T redux(u32 opcode, T value, u32 mask, Combine combine) {
  const WarpExchange& exchange = meet_warp(opcode, mask, value);
  T result = exchange.values[std::countr_zero(mask)];
  for (u32 rest = mask & (mask - 1); rest != 0; rest &= rest - 1)
    result = combine(result, T(exchange.values[std::countr_zero(rest)]));
  return result;
}

}  // namespace gpu_sim::ptx

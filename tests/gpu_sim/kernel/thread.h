// One simulated CUDA thread, as translated code sees it. The scheduler owns it, and runs one at a time.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

// Translated functions are so long that the compiler would otherwise stop inlining into them.
#define GPU_SIM_INLINE [[gnu::always_inline]] inline

namespace gpu_sim {

inline constexpr uint32_t kWarpSize = 32;
inline constexpr uint32_t kLocalBytes = 16 << 10;

struct Extent {
  uint32_t x = 1, y = 1, z = 1;

  uint64_t volume() const { return uint64_t{x} * y * z; }
};

// What the lanes of a warp brought to their last *.sync instruction.
struct WarpExchange {
  uint64_t values[kWarpSize];
  uint32_t nonzero;  // A bit for each lane.
};

struct Thread {
  uint64_t instructions;
  uint64_t device_window;
  std::byte* shared;
  uint32_t shared_bytes;
  std::byte* local;
  uint32_t local_bytes;  // In use by the functions now running.
  std::span<const uint8_t> constants;
  bool watch_stores;
  bool carry;
  uint32_t lane, warp;
  Extent index, block_size, block_index, grid_size;
};

// Prints what the running thread did wrong and aborts. An error code could be swallowed by a fallback.
[[noreturn]] void fault(const char* what, uint64_t detail);

// Waits for the lanes of `mask`, which must all come with the same mask and `opcode`.
const WarpExchange& meet_warp(uint32_t opcode, uint32_t mask, uint64_t value);

// Waits for the whole block, and returns how many threads came with a true `vote`.
uint32_t meet_block(uint32_t barrier, bool vote);

// Told of every global store while Thread::watch_stores is set.
void note_store(std::byte* bytes);

}  // namespace gpu_sim

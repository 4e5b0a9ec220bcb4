// Runs a launch, one block after another, with a fiber for each thread. One host thread at a time may call
// it.
#pragma once

#include <vector>

#include "kernel/module.h"
#include "kernel/thread.h"

namespace gpu_sim {

inline constexpr uint32_t kMostThreads = 1024;

struct Launch {
  const Kernel* kernel;
  int device;
  Extent grid, block;
  std::vector<std::vector<std::byte>> parameters;
  bool corrupt;  // Flips one bit of what each block stores.
};

struct Cost {
  uint64_t thread_instructions = 0;
  // Between two meetings, a warp takes at least as many slots as its slowest lane has instructions.
  uint64_t issue_slots = 0;
};

Cost run(Launch& launch);

}  // namespace gpu_sim

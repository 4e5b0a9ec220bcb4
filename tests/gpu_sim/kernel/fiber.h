// Stacks that take turns on one host thread. swapcontext would cost a system call for every warp shuffle.
#pragma once

#include <cstddef>
#include <span>

namespace gpu_sim {

// A suspended fiber is the top of its stack.
using Fiber = void*;

// `start` runs on the first switch to the fiber, and must never return. The stack must outlast the fiber.
Fiber make_fiber(std::span<std::byte> stack, void (*start)());

// Suspends the caller into `from`, and resumes `to`.
extern "C" [[gnu::visibility("hidden")]] void gpu_sim_switch_fiber(Fiber* from, Fiber to);

}  // namespace gpu_sim

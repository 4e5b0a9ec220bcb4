// The work that can be put on a stream: checked at the call, and done when the stream gets to it. The caller
// holds the machine's lock.
#pragma once

#include "kernel/thread.h"
#include "machine/machine.h"

namespace gpu_sim {

struct Copy {
  uint64_t to, from;
  size_t row_bytes;
  size_t rows = 1;
  size_t to_pitch = 0, from_pitch = 0;
};

void enqueue_copy(Api api, Stream& stream, const Copy& copy);
void enqueue_fill(Stream& stream, uint64_t address, uint8_t value, size_t bytes);
void enqueue_launch(Stream& stream, const Kernel& kernel, Extent grid, Extent block, void** parameters);

}  // namespace gpu_sim

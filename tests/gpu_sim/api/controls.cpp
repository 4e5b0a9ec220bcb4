// What python/gpu_sim/library.py calls. None of it counts as a CUDA call.
#include "machine/machine.h"

using namespace gpu_sim;

extern "C" {

// Valid until the thread's next call.
const char* gpu_sim_report() {
  thread_local std::string report;
  const std::scoped_lock lock(machine().mutex);
  report = machine().counters.report();
  return report.c_str();
}

void gpu_sim_reset() {
  const std::scoped_lock lock(machine().mutex);
  machine().counters.reset();
}

void gpu_sim_read_settings() {
  const std::scoped_lock lock(machine().mutex);
  machine().settings = read_settings();
}

void gpu_sim_finish_stream(int device, CUstream stream) {
  const std::scoped_lock lock(machine().mutex);
  machine().streams.stream(stream, device).finish();
}

uint64_t gpu_sim_backing_offset() {
  return kBackingOffset;
}

}  // extern "C"

// What is being simulated, as the GPU_SIM_* environment variables say. README.md describes each.
#pragma once

#include <cstdint>
#include <string>

namespace gpu_sim {

struct GpuModel {
  const char* key;
  const char* name;
  int major, minor;
  int multiprocessors;
  // The limits of one multiprocessor.
  int threads, blocks, shared_bytes;
  int reserved_shared_bytes;  // For each block.
  uint64_t memory_bytes;
};

struct Settings {
  GpuModel gpu;
  int devices;
  int driver_version;
  uint64_t driver_pin_limit;
  uint64_t runtime_pin_limit;
  bool eager;
  std::string corrupt_kernel;
  std::string failing_kernel;
};

// Ends the process on a value that it cannot read: a test must not pass on a GPU that it did not ask for.
Settings read_settings();

}  // namespace gpu_sim

// Loaded modules and their functions. Nothing is compiled here: a module is matched with the translation that
// the build made of the same text. Guarded by the machine's lock.
#pragma once

#include <cuda.h>

#include <map>
#include <string_view>

#include "kernel/module.h"
#include "machine/settings.h"

namespace gpu_sim {

// Each method takes the device whose context is current, and refuses a handle from another.
class Modules {
 public:
  explicit Modules(const Settings& settings) : settings_(settings) {}

  CUmodule load(int device, std::string_view ptx);
  CUfunction find(int device, CUmodule module, std::string_view name);
  const Kernel& kernel(int device, CUfunction function) const;

 private:
  const Settings& settings_;
  uintptr_t next_handle_ = 0x10000000;
  std::map<std::pair<int, CUmodule>, const Module*> modules_;
  std::map<std::pair<int, CUfunction>, const Kernel*> functions_;
};

int blocks_per_multiprocessor(const GpuModel& gpu, const Kernel& kernel, int threads, size_t dynamic_bytes);

}  // namespace gpu_sim

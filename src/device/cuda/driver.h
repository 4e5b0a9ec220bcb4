// NVIDIA's driver, opened when first needed. tidemill links no CUDA runtime, since each runtime demands a
// driver as new as itself, and works on the primary context, which it shares with PyTorch. Thread-safe.
#pragma once

#include <string_view>

#include "device/cuda/driver_api.h"
#include "tidemill/tensor.h"

namespace tidemill::device::cuda {

// Throws, naming the cause, if there is no driver or it does not start.
const DriverApi& driver();

// Throws OutOfMemory or Error, saying "cannot <action>" and CUDA's reason.
void check(Status status, std::string_view action);

// One GPU. A plain value: its primary context stays retained for the life of the process.
struct Context {
  // Throws if the machine has no such GPU.
  static Context of(DeviceIndex index);

  int attribute(int which) const;

  DeviceIndex index;
  int device;
  CUctx_st* handle;
};

// Makes a context current on this thread for a scope, and then puts back whichever PyTorch had there.
class Current {
 public:
  explicit Current(const Context& context);
  Current(const Current&) = delete;
  Current& operator=(const Current&) = delete;
  ~Current();

 private:
  int capture_mode_ = kRelaxedCapture;
};

}  // namespace tidemill::device::cuda

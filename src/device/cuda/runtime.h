// What every caller of the CUDA runtime needs. Only .cu files include this.
#pragma once

#include <cuda_runtime_api.h>

#include <string_view>

#include "tidemill/tensor.h"

namespace tidemill::device {

// Throws OutOfMemory or Error, saying "cannot <action>" and CUDA's reason.
void check_cuda(cudaError_t status, std::string_view action);

// Makes a device current on this thread for a scope. The thread's context is shared with PyTorch, so it is
// put back; through the driver, because cudaSetDevice would create a context on a device that had none.
class DeviceScope {
 public:
  explicit DeviceScope(DeviceIndex index);
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;
  ~DeviceScope();

 private:
  struct CUctx_st* previous_ = nullptr;
  cudaStreamCaptureMode capture_mode_ = cudaStreamCaptureModeRelaxed;
};

}  // namespace tidemill::device

#include <cuda.h>
#include <dlfcn.h>

#include <string>

#include "device/cuda/runtime.h"
#include "device/device.h"

namespace tidemill::device {
namespace {

// Looked up at run time, so that the library loads where there is no driver.
struct Driver {
  decltype(&cuCtxGetCurrent) get_context = nullptr;
  decltype(&cuCtxSetCurrent) set_context = nullptr;

  Driver() {
    void* library = dlopen("libcuda.so.1", RTLD_NOW);
    if (library == nullptr) return;
    get_context = reinterpret_cast<decltype(get_context)>(dlsym(library, "cuCtxGetCurrent"));
    set_context = reinterpret_cast<decltype(set_context)>(dlsym(library, "cuCtxSetCurrent"));
  }
};

const Driver& driver() {
  static const Driver instance;
  return instance;
}

}  // namespace

void check_cuda(cudaError_t status, std::string_view action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Or the next kernel launch on this thread would report it again.
  const std::string message = "cannot " + std::string(action) + ": " + cudaGetErrorString(status);
  if (status == cudaErrorMemoryAllocation) throw OutOfMemory(message);
  throw Error(message);
}

DeviceScope::DeviceScope(DeviceIndex index) {
  // This fails before the driver is initialised, when there is no context to keep.
  if (driver().get_context != nullptr && driver().get_context(&previous_) != CUDA_SUCCESS)
    previous_ = nullptr;
  const cudaError_t status = cudaSetDevice(index);
  if (status != cudaSuccess) check_cuda(status, "use cuda:" + std::to_string(index));
  // Otherwise a background save would break a graph that another thread is capturing.
  cudaThreadExchangeStreamCaptureMode(&capture_mode_);
}

DeviceScope::~DeviceScope() {
  cudaThreadExchangeStreamCaptureMode(&capture_mode_);
  if (driver().set_context != nullptr) driver().set_context(previous_);
}

}  // namespace tidemill::device

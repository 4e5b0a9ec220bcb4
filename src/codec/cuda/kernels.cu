// The kernels' entry points, and their launch.
#include <map>

#include "codec/batch/backend.h"
#include "codec/cuda/decode.cuh"
#include "codec/cuda/encode.cuh"
#include "device/cuda/runtime.h"

namespace tidemill::codec {
namespace cuda {

// Two blocks on each multiprocessor, so that one's serial steps hide behind the other's streams.
__global__ void __launch_bounds__(kThreads, 2) encode_kernel(Job* jobs) {
  __shared__ EncodeMemory memory;
  encode_job(jobs[blockIdx.x], memory);
}

__global__ void __launch_bounds__(kThreads, 2) adopt_frame_kernel(Job* jobs) {
  __shared__ Totals totals;
  adopt_frame(jobs[blockIdx.x], totals);
}

// On sm_120 the decoder would spill a register under that limit.
#if __CUDA_ARCH__ >= 1200
constexpr int kDecodeBlocks = 1;
#else
constexpr int kDecodeBlocks = 2;
#endif

__global__ void __launch_bounds__(kThreads, kDecodeBlocks) decode_kernel(Job* jobs, bool only_check) {
  __shared__ DecodeMemory memory;
  decode_job(jobs[blockIdx.x], only_check, memory);
}

}  // namespace cuda
namespace {

void launch(Kernel kernel, std::span<Job> jobs, device::Stream& stream) {
  const void* entry = kernel == Kernel::kEncode ? reinterpret_cast<const void*>(cuda::encode_kernel)
                      : kernel == Kernel::kAdoptFrame
                          ? reinterpret_cast<const void*>(cuda::adopt_frame_kernel)
                          : reinterpret_cast<const void*>(cuda::decode_kernel);
  Job* first = jobs.data();
  bool only_check = kernel == Kernel::kCheck;
  // A kernel reads as many of these as it has parameters.
  void* arguments[] = {&first, &only_check};
  device::check_cuda(cudaLaunchKernel(entry, dim3(jobs.size()), dim3(cuda::kThreads), arguments, 0,
                                      reinterpret_cast<cudaStream_t>(stream.handle())),
                     "launch the codec's kernel");
}

// Whether the build has code that this GPU can run.
bool has_kernels() {
  cudaFuncAttributes attributes{};
  const cudaError_t status =
      cudaFuncGetAttributes(&attributes, reinterpret_cast<const void*>(cuda::encode_kernel));
  if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidDeviceFunction ||
      status == cudaErrorUnsupportedPtxVersion) {
    cudaGetLastError();
    return false;
  }
  device::check_cuda(status, "load the codec's kernels");
  return true;
}

// A GPU is checked once in a process, and once more if nvCOMP turns up later.
std::shared_ptr<Trust> trust_in(DeviceIndex index, bool with_nvcomp) {
  static std::mutex mutex;
  static std::map<std::pair<DeviceIndex, bool>, std::shared_ptr<Trust>> known;
  const std::scoped_lock lock(mutex);
  auto& trust = known[{index, with_nvcomp}];
  if (!trust) trust = std::make_shared<Trust>();
  return trust;
}

}  // namespace

Backend cuda_backend(DeviceIndex index) {
  Backend backend;
  backend.on_device = [index](const std::function<void()>& body) {
    const device::DeviceScope scope(index);
    body();
  };
  const device::DeviceScope scope(index);
  if (has_kernels()) {
    backend.launch = [index](Kernel kernel, std::span<Job> jobs, device::Stream& stream) {
      const device::DeviceScope current(index);
      launch(kernel, jobs, stream);
    };
  }
  backend.nvcomp = find_nvcomp();
  backend.trust = trust_in(index, backend.nvcomp != nullptr);
  return backend;
}

}  // namespace tidemill::codec

// The CUDA back end: each method is one or two calls to the runtime.
#include <algorithm>
#include <string>

#include "device/cuda/runtime.h"
#include "device/device.h"

namespace tidemill::device {
namespace {

// For destructors. Freeing fails only when the context is already lost (at exit, after a fork or a fault),
// and the resource has then gone with it.
template <typename Call>
void release(DeviceIndex index, const Call& call) noexcept {
  try {
    const DeviceScope scope(index);
    check_cuda(call(), "free a CUDA resource");
  } catch (const std::exception&) {
    return;
  }
}

class CudaEvent final : public Event {
 public:
  CudaEvent(DeviceIndex index, unsigned flags) : index_(index) {
    const DeviceScope scope(index_);
    // Waiters sleep instead of spinning, since the host's cores have the optimizer to run.
    check_cuda(cudaEventCreateWithFlags(&event_, flags | cudaEventBlockingSync), "create a CUDA event");
  }

  ~CudaEvent() override {
    release(index_, [&] { return cudaEventDestroy(event_); });
  }

  void synchronize() override {
    const DeviceScope scope(index_);
    check_cuda(cudaEventSynchronize(event_), "wait for a CUDA event");
  }

  double seconds_since(Event& earlier) override {
    earlier.synchronize();
    synchronize();
    const DeviceScope scope(index_);
    float milliseconds = 0;
    check_cuda(cudaEventElapsedTime(&milliseconds, dynamic_cast<CudaEvent&>(earlier).event_, event_),
               "time two CUDA events");
    return milliseconds / 1e3;
  }

  cudaEvent_t get() const { return event_; }

 private:
  DeviceIndex index_;
  cudaEvent_t event_ = nullptr;
};

class CudaStream final : public Stream {
 public:
  CudaStream(DeviceIndex index, cudaStream_t borrowed) : index_(index), stream_(borrowed) {}

  explicit CudaStream(DeviceIndex index) : index_(index), owned_(true) {
    const DeviceScope scope(index_);
    // PyTorch computes on the legacy default stream, with which a blocking stream would take turns.
    check_cuda(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking), "create a CUDA stream");
  }

  ~CudaStream() override {
    if (!owned_) return;
    release(index_, [&] { return cudaStreamSynchronize(stream_); });
    release(index_, [&] { return cudaStreamDestroy(stream_); });
  }

  void upload(const Copy& copy) override { transfer(copy, cudaMemcpyHostToDevice, "copy to the GPU"); }
  void download(const Copy& copy) override { transfer(copy, cudaMemcpyDeviceToHost, "copy from the GPU"); }

  void fill(Bytes memory, uint8_t value) override {
    if (memory.empty()) return;
    const DeviceScope scope(index_);
    check_cuda(cudaMemsetAsync(memory.data(), value, memory.size(), stream_), "fill GPU memory");
  }

  std::shared_ptr<Event> record() override { return record_with(cudaEventDisableTiming); }
  std::shared_ptr<Event> record_timed() override { return record_with(cudaEventDefault); }

  void wait(const std::shared_ptr<Event>& event) override {
    const DeviceScope scope(index_);
    check_cuda(cudaStreamWaitEvent(stream_, dynamic_cast<CudaEvent&>(*event).get(), cudaEventWaitDefault),
               "order a CUDA stream after an event");
  }

  void synchronize() override { record()->synchronize(); }
  uintptr_t handle() const override { return reinterpret_cast<uintptr_t>(stream_); }

 private:
  std::shared_ptr<Event> record_with(unsigned flags) {
    const DeviceScope scope(index_);
    auto event = std::make_shared<CudaEvent>(index_, flags);
    check_cuda(cudaEventRecord(event->get(), stream_), "record a CUDA event");
    return event;
  }

  void transfer(const Copy& copy, cudaMemcpyKind kind, std::string_view action) {
    if (copy.row_bytes == 0 || copy.rows == 0) return;
    const DeviceScope scope(index_);
    const size_t widest = std::max(copy.to_stride, copy.from_stride);
    const size_t narrowest = std::min(copy.to_stride, copy.from_stride);
    if (copy.rows == 1 || (narrowest == copy.row_bytes && widest == copy.row_bytes)) {
      check_cuda(cudaMemcpyAsync(copy.to, copy.from, copy.row_bytes * copy.rows, kind, stream_), action);
    } else if (narrowest >= copy.row_bytes && widest <= INT32_MAX) {
      check_cuda(cudaMemcpy2DAsync(copy.to, copy.to_stride, copy.from, copy.from_stride, copy.row_bytes,
                                   copy.rows, kind, stream_),
                 action);
    } else {  // A 2-D copy takes no pitch below the width or above cudaDevAttrMaxPitch, which is an int.
      for (size_t row = 0; row < copy.rows; ++row) {
        check_cuda(cudaMemcpyAsync(copy.to + row * copy.to_stride, copy.from + row * copy.from_stride,
                                   copy.row_bytes, kind, stream_),
                   action);
      }
    }
  }

  DeviceIndex index_;
  cudaStream_t stream_ = nullptr;
  bool owned_ = false;
};

class CudaDevice final : public Device {
 public:
  explicit CudaDevice(DeviceIndex index) : index_(index) { const DeviceScope exists(index_); }

  DeviceIndex index() const override { return index_; }

  Memory allocate(size_t bytes) override {
    if (bytes == 0) return {};
    const DeviceScope scope(index_);
    void* data = nullptr;
    check_cuda(cudaMalloc(&data, bytes),
               "allocate " + std::to_string(bytes) + " bytes on cuda:" + std::to_string(index_));
    return {static_cast<std::byte*>(data),
            [index = index_](std::byte* memory) { release(index, [&] { return cudaFree(memory); }); }};
  }

  uint64_t free_bytes() override {
    const DeviceScope scope(index_);
    size_t free = 0;
    size_t total = 0;
    check_cuda(cudaMemGetInfo(&free, &total), "ask for the free memory");
    return free;
  }

  Memory pin(Bytes host) override {
    if (host.empty()) return {};
    const DeviceScope scope(index_);
    check_cuda(cudaHostRegister(host.data(), host.size(), cudaHostRegisterPortable),
               "pin " + std::to_string(host.size()) + " bytes of host memory");
    return {host.data(), [index = index_](std::byte* memory) {
              release(index, [&] { return cudaHostUnregister(memory); });
            }};
  }

  std::unique_ptr<Stream> make_stream() override { return std::make_unique<CudaStream>(index_); }

  std::unique_ptr<Stream> caller_stream(uintptr_t handle) override {
    return std::make_unique<CudaStream>(index_, reinterpret_cast<cudaStream_t>(handle));
  }

 private:
  DeviceIndex index_;
};

}  // namespace

std::shared_ptr<Device> open_cuda(DeviceIndex index) {
  return std::make_shared<CudaDevice>(index);
}

int cuda_device_count() {
  int count = 0;
  if (cudaGetDeviceCount(&count) == cudaSuccess) return count;
  cudaGetLastError();
  return 0;
}

}  // namespace tidemill::device

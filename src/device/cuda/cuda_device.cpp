// The CUDA back end: each method is one or two calls to the driver.
#include <algorithm>
#include <map>

#include "base/fail.h"
#include "base/mutex.h"
#include "device/cuda/driver.h"
#include "device/device.h"

namespace tidemill::device {
namespace cuda {
namespace {

// For destructors. Freeing fails only when the context is already lost (at exit, after a fork or a fault),
// and the resource has then gone with it.
template <typename Call>
void release(const Context& context, const Call& call) noexcept {
  try {
    const Current current(context);
    call();
  } catch (const std::exception&) {
    return;
  }
}

Address address_of(const std::byte* memory) {
  return reinterpret_cast<uintptr_t>(memory);
}

class CudaEvent final : public Event {
 public:
  CudaEvent(const Context& context, unsigned flags) : context_(context) {
    const Current current(context_);
    // Waiters sleep instead of spinning, since the host's cores have the optimizer to run.
    check(driver().create_event(&event_, flags | kSleepingEvent), "create a CUDA event");
  }

  ~CudaEvent() override {
    release(context_, [&] { driver().destroy_event(event_); });
  }

  void synchronize() override {
    const Current current(context_);
    check(driver().synchronize_event(event_), "wait for a CUDA event");
  }

  double seconds_since(Event& earlier) override {
    earlier.synchronize();
    synchronize();
    const Current current(context_);
    float milliseconds = 0;
    check(driver().time_events(&milliseconds, dynamic_cast<CudaEvent&>(earlier).event_, event_),
          "time two CUDA events");
    return milliseconds / 1e3;
  }

  CUevent_st* get() const { return event_; }

 private:
  Context context_;
  CUevent_st* event_ = nullptr;
};

class CudaStream final : public Stream {
 public:
  CudaStream(const Context& context, CUstream_st* borrowed) : context_(context), stream_(borrowed) {}

  explicit CudaStream(const Context& context) : context_(context), owned_(true) {
    const Current current(context_);
    // PyTorch computes on the legacy default stream, with which a blocking stream would take turns.
    check(driver().create_stream(&stream_, kNonBlockingStream), "create a CUDA stream");
  }

  ~CudaStream() override {
    if (!owned_) return;
    release(context_, [&] {
      driver().synchronize_stream(stream_);
      driver().destroy_stream(stream_);
    });
  }

  void upload(const Copy& copy) override { transfer(copy, true); }
  void download(const Copy& copy) override { transfer(copy, false); }

  void fill(Bytes memory, uint8_t value) override {
    if (memory.empty()) return;
    const Current current(context_);
    check(driver().fill(address_of(memory.data()), value, memory.size(), stream_), "fill GPU memory");
  }

  void launch(std::function<void()> work) override { work(); }

  std::shared_ptr<Event> record() override { return record_with(kUntimedEvent); }
  std::shared_ptr<Event> record_timed() override { return record_with(0); }

  void wait(const std::shared_ptr<Event>& event) override {
    const Current current(context_);
    check(driver().wait_for_event(stream_, dynamic_cast<CudaEvent&>(*event).get(), 0),
          "order a CUDA stream after an event");
  }

  void synchronize() override { record()->synchronize(); }
  uintptr_t handle() const override { return reinterpret_cast<uintptr_t>(stream_); }

 private:
  std::shared_ptr<Event> record_with(unsigned flags) {
    const Current current(context_);
    auto event = std::make_shared<CudaEvent>(context_, flags);
    check(driver().record_event(event->get(), stream_), "record a CUDA event");
    return event;
  }

  void transfer(const Copy& copy, bool up) {
    if (copy.row_bytes == 0 || copy.rows == 0) return;
    const Current current(context_);
    const std::string_view action = up ? "copy to the GPU" : "copy from the GPU";
    const auto run = [&](std::byte* to, const std::byte* from, size_t bytes) {
      check(up ? driver().upload(address_of(to), from, bytes, stream_)
               : driver().download(to, address_of(from), bytes, stream_),
            action);
    };
    const auto side = [](const std::byte* data, size_t pitch, bool on_device) {
      return on_device ? Copy2D::Side{.memory = kDeviceMemory, .device = address_of(data), .pitch = pitch}
                       : Copy2D::Side{.memory = kHostMemory, .host = data, .pitch = pitch};
    };
    const auto [narrowest, widest] = std::minmax(copy.to_stride, copy.from_stride);
    if (copy.rows == 1 || (narrowest == copy.row_bytes && widest == copy.row_bytes)) {
      run(copy.to, copy.from, copy.row_bytes * copy.rows);
    } else if (narrowest >= copy.row_bytes && widest <= INT32_MAX) {
      const Copy2D rows{side(copy.from, copy.from_stride, !up), side(copy.to, copy.to_stride, up),
                        copy.row_bytes, copy.rows};
      check(driver().copy_2d(&rows, stream_), action);
    } else {  // A 2-D copy takes no pitch below the width or above the GPU's largest, which is an int.
      for (size_t row = 0; row < copy.rows; ++row)
        run(copy.to + row * copy.to_stride, copy.from + row * copy.from_stride, copy.row_bytes);
    }
  }

  Context context_;
  CUstream_st* stream_ = nullptr;
  bool owned_ = false;
};

class CudaDevice final : public Device {
 public:
  explicit CudaDevice(DeviceIndex index) : context_(Context::of(index)) {}

  DeviceIndex index() const override { return context_.index; }

  Memory allocate(size_t bytes) override {
    if (bytes == 0) return {};
    const Current current(context_);
    Address data = 0;
    check(driver().allocate(&data, bytes), formatted("allocate {} bytes on {}", bytes, name()));
    return {reinterpret_cast<std::byte*>(data), [context = context_](std::byte* memory) {
              release(context, [&] { driver().free(address_of(memory)); });
            }};
  }

  uint64_t free_bytes() override {
    const Current current(context_);
    size_t free = 0;
    size_t total = 0;
    check(driver().get_memory_info(&free, &total), "ask for the free memory");
    return free;
  }

  Memory pin(Bytes host) override {
    if (host.empty()) return {};
    try {
      const Current current(context_);
      check(driver().pin(host.data(), host.size(), kPortablePinning),
            formatted("pin {} bytes of host memory", host.size()));
    } catch (const Error& error) {
      warn_once(Trouble::kPinning,
                formatted("{}. Copies to and from {} still work, but are slower. Free host memory, or lift "
                          "the system's limit on pinned memory.",
                          error.what(), name()));
      return {};
    }
    return {host.data(),
            [context = context_](std::byte* memory) { release(context, [&] { driver().unpin(memory); }); }};
  }

  std::unique_ptr<Stream> make_stream() override { return std::make_unique<CudaStream>(context_); }

  std::unique_ptr<Stream> caller_stream(uintptr_t handle) override {
    return std::make_unique<CudaStream>(context_, reinterpret_cast<CUstream_st*>(handle));
  }

 private:
  Context context_;
};

}  // namespace
}  // namespace cuda

std::shared_ptr<Device> open_cuda(DeviceIndex index) {
  static Mutex mutex;
  // Leaked, since a thread that is still saving at exit may ask.
  static auto* const opened PT_GUARDED_BY(mutex) = new std::map<DeviceIndex, std::shared_ptr<Device>>;
  const MutexLock lock(mutex);
  std::shared_ptr<Device>& device = (*opened)[index];
  if (!device) device = std::make_shared<cuda::CudaDevice>(index);
  return device;
}

}  // namespace tidemill::device

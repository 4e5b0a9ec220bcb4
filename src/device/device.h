// An accelerator as the layers above see it: memory, ordered streams of copies, and events between them.
// The CPU back end is a real one (streams are threads, memory is a capped pool), so the same scheduling code
// runs with and without a GPU. Any thread may call any method; each selects its own CUDA device.
// A Device must outlive its streams, events and memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "base/buffer.h"
#include "base/mutex.h"
#include "tidemill/error.h"
#include "tidemill/tensor.h"

namespace tidemill::device {

class OutOfMemory : public Error {
 public:
  using Error::Error;
};

// Owns device memory, or the pinning of a host range. The owner waits for work that uses it before freeing.
using Memory = std::unique_ptr<std::byte, std::function<void(std::byte*)>>;

// A point in one stream.
class Event {
 public:
  virtual ~Event() = default;
  // Blocks the calling thread until the stream has passed the point.
  virtual void synchronize() = 0;
  // The time from `earlier` to this point. Both come from record_timed on one device. Waits for both.
  virtual double seconds_since(Event& earlier) = 0;
};

// `rows` runs of `row_bytes` each; a stride is the distance in bytes from one run to the next.
struct Copy {
  std::byte* to = nullptr;
  const std::byte* from = nullptr;
  size_t row_bytes = 0;
  size_t rows = 1;
  size_t to_stride = 0;
  size_t from_stride = 0;
};

// Work runs in the order given. Calls return before it is done, so memory must stay valid until then.
// Destroying a stream from make_stream waits for its work.
class Stream {
 public:
  virtual ~Stream() = default;
  virtual void upload(const Copy& copy) = 0;
  virtual void download(const Copy& copy) = 0;
  // Sets device memory to one byte value.
  virtual void fill(Bytes memory, uint8_t value) = 0;
  // For another library's work, in this stream's order. On a GPU `work` is called at once, and queues its own
  // operations on `handle()`. On the CPU it is the operation, and `synchronize` rethrows what it throws.
  virtual void launch(std::function<void()> work) = 0;
  virtual std::shared_ptr<Event> record() = 0;
  // Like record, but the event also notes when it was passed.
  virtual std::shared_ptr<Event> record_timed() = 0;
  // Holds back this stream's later work until the event, which is from the same device.
  virtual void wait(const std::shared_ptr<Event>& event) = 0;
  virtual void synchronize() = 0;
  // The CUstream, or 0 on the CPU.
  virtual uintptr_t handle() const = 0;
};

// What makes a device slower than it should be.
enum class Trouble : uint8_t { kPinning, kMemory, kKernels, kNvcomp };

class Device {
 public:
  virtual ~Device() = default;
  virtual DeviceIndex index() const = 0;
  std::string name() const;
  // Aligned to 256 bytes. Throws OutOfMemory.
  virtual Memory allocate(size_t bytes) = 0;
  virtual uint64_t free_bytes() = 0;
  // Page-locks the caller's memory, at its exact size, so that copies to and from it are asynchronous.
  // If the system refuses, this warns and returns null. Copies still work then, but hold up their caller.
  virtual Memory pin(Bytes host) = 0;
  virtual std::unique_ptr<Stream> make_stream() = 0;
  // The stream on which the caller computes, not owned. On the CPU that is the calling thread itself: its
  // work is done when the call returns, and `wait` blocks.
  virtual std::unique_ptr<Stream> caller_stream(uintptr_t handle) = 0;

  // Keeps the first message of each kind for the user.
  void warn_once(Trouble trouble, std::string message);
  // Those since the last call.
  std::vector<std::string> take_warnings();

 private:
  Mutex warnings_mutex_;
  std::set<Trouble> troubles_ GUARDED_BY(warnings_mutex_);
  std::vector<std::string> warnings_ GUARDED_BY(warnings_mutex_);
};

struct CpuOptions {
  uint64_t memory_limit = UINT64_MAX;
  // To simulate a link: its speed each way (0 for no limit) and a random delay before each operation.
  double link_bytes_per_second = 0;
  double max_jitter_seconds = 0;
  uint64_t seed = 0;
};

std::shared_ptr<Device> open_cpu(const CpuOptions& options = {});

// A process has one object for each GPU. Throws, naming the cause, if there is no driver or no such GPU.
std::shared_ptr<Device> open_cuda(DeviceIndex index);

}  // namespace tidemill::device

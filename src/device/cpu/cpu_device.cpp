// The CPU back end: streams are threads, and memory is a pool with a cap.
#include <algorithm>
#include <chrono>
#include <cstring>
#include <optional>
#include <random>
#include <thread>

#include "base/fail.h"
#include "base/mutex.h"
#include "device/device.h"
#include "device/work_queue.h"

namespace tidemill::device {
namespace {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

class CpuEvent final : public Event {
 public:
  void pass() {
    const MutexLock lock(mutex_);
    time_ = Clock::now();
    passed_.notify_all();
  }

  void synchronize() override { time(); }

  double seconds_since(Event& earlier) override {
    return Seconds(time() - dynamic_cast<CpuEvent&>(earlier).time()).count();
  }

 private:
  Clock::time_point time() {
    const MutexLock lock(mutex_);
    while (!time_) passed_.wait(mutex_);
    return *time_;
  }

  Mutex mutex_;
  Condition passed_;
  std::optional<Clock::time_point> time_ GUARDED_BY(mutex_);
};

// One direction of the simulated link, which all streams share.
class Link {
 public:
  explicit Link(double bytes_per_second) : bytes_per_second_(bytes_per_second) {}

  void carry(const Copy& copy) {
    if (copy.row_bytes == 0) return;
    const Clock::time_point arrival = book(copy.row_bytes * copy.rows);
    for (size_t row = 0; row < copy.rows; ++row) {
      std::memcpy(copy.to + row * copy.to_stride, copy.from + row * copy.from_stride, copy.row_bytes);
    }
    std::this_thread::sleep_until(arrival);
  }

 private:
  Clock::time_point book(size_t bytes) {
    if (bytes_per_second_ <= 0) return {};
    const auto duration = std::chrono::duration_cast<Clock::duration>(Seconds(bytes / bytes_per_second_));
    const MutexLock lock(mutex_);
    return free_at_ = std::max(free_at_, Clock::now()) + duration;
  }

  const double bytes_per_second_;
  Mutex mutex_;
  Clock::time_point free_at_ GUARDED_BY(mutex_);
};

class CpuDevice final : public Device {
 public:
  explicit CpuDevice(const CpuOptions& options)
      : up(options.link_bytes_per_second),
        down(options.link_bytes_per_second),
        options_(options),
        random_(options.seed) {}

  DeviceIndex index() const override { return kHost; }

  Memory allocate(size_t bytes) override {
    const MutexLock lock(mutex_);
    if (bytes > options_.memory_limit - used_) {
      fail<OutOfMemory>("cannot allocate {} bytes on the CPU device: {} of its {} are in use", bytes, used_,
                        options_.memory_limit);
    }
    auto buffer = std::make_shared<Buffer>(bytes);
    Memory memory(buffer->data(), [this, buffer](std::byte*) {
      const MutexLock lock(mutex_);
      used_ -= buffer->size();
      *buffer = Buffer();
    });
    used_ += bytes;
    return memory;
  }

  uint64_t free_bytes() override {
    const MutexLock lock(mutex_);
    return options_.memory_limit - used_;
  }

  Memory pin(Bytes host) override {
    return {host.data(), [](std::byte*) {}};
  }

  std::unique_ptr<Stream> make_stream() override;
  std::unique_ptr<Stream> caller_stream(uintptr_t handle) override;

  void jitter() {
    if (options_.max_jitter_seconds <= 0) return;
    MutexLock lock(mutex_);
    const Seconds delay(std::uniform_real_distribution<>(0, options_.max_jitter_seconds)(random_));
    lock.unlock();
    std::this_thread::sleep_for(delay);
  }

  Link up;
  Link down;

 private:
  const CpuOptions options_;
  Mutex mutex_;
  std::mt19937_64 random_ GUARDED_BY(mutex_);
  uint64_t used_ GUARDED_BY(mutex_) = 0;
};

class CpuStream final : public Stream {
 public:
  CpuStream(CpuDevice& device, bool own_thread) : device_(device) {
    if (own_thread) queue_.emplace();
  }

  void upload(const Copy& copy) override {
    run([this, copy] { device_.up.carry(copy); });
  }

  void download(const Copy& copy) override {
    run([this, copy] { device_.down.carry(copy); });
  }

  void fill(Bytes memory, uint8_t value) override {
    run([memory, value] { std::fill(memory.begin(), memory.end(), std::byte{value}); });
  }

  void launch(std::function<void()> work) override { run(work); }

  std::shared_ptr<Event> record() override {
    auto event = std::make_shared<CpuEvent>();
    run([event] { event->pass(); });
    return event;
  }

  std::shared_ptr<Event> record_timed() override { return record(); }

  void wait(const std::shared_ptr<Event>& event) override {
    run([event] { event->synchronize(); });
  }

  void synchronize() override {
    if (queue_) queue_->wait_for_all();
  }

  uintptr_t handle() const override { return 0; }

 private:
  template <typename Work>
  void run(const Work& work) {
    const auto task = [this, work] {
      device_.jitter();
      work();
    };
    if (queue_) {
      queue_->push(task);
    } else {
      task();
    }
  }

  CpuDevice& device_;
  std::optional<WorkQueue> queue_;
};

std::unique_ptr<Stream> CpuDevice::make_stream() {
  return std::make_unique<CpuStream>(*this, true);
}

std::unique_ptr<Stream> CpuDevice::caller_stream(uintptr_t /*handle*/) {
  return std::make_unique<CpuStream>(*this, false);
}

}  // namespace

std::shared_ptr<Device> open_cpu(const CpuOptions& options) {
  return std::make_shared<CpuDevice>(options);
}

}  // namespace tidemill::device

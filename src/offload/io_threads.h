// Threads that each wait for one request to the disk, so that several are in flight. They take tasks in turn.
// Thread-safe. Destroying them runs what is still queued.
#pragma once

#include <array>
#include <atomic>
#include <functional>
#include <future>

#include "device/work_queue.h"

namespace tidemill::offload {

// The end of a task, and its exception, for any number of waiters.
using Done = std::shared_future<void>;

class IoThreads {
 public:
  Done run(std::function<void()> task);

 private:
  std::atomic<size_t> next_ = 0;
  std::array<device::WorkQueue, 8> queues_;
};

}  // namespace tidemill::offload

// What each stream and thread did, and when, on one clock. A step's timings and the trace come from it.
#pragma once

#include <memory>
#include <string_view>
#include <vector>

#include "base/mutex.h"
#include "base/stopwatch.h"
#include "device/device.h"

namespace tidemill::engine {

// The texts are literals. Times are seconds since the timeline was made.
struct Span {
  std::string_view track;
  std::string_view name;
  size_t block = 0;
  double start = 0;
  double end = 0;
};

class Timeline {
 public:
  // Any thread may call these four.
  double now() const { return clock_.seconds(); }
  // Work on the host that began at `start` and has just ended.
  void add(std::string_view track, std::string_view name, size_t block, double start);
  void add(const Span& span);
  std::vector<Span> take();

  // Work between two timed events. Its times are read only in `settle`, so this never waits for the device.
  // Only the training thread calls these two.
  void add(std::string_view track, std::string_view name, size_t block, std::shared_ptr<device::Event> start,
           std::shared_ptr<device::Event> end);
  // To be called when the streams are idle.
  void settle(device::Stream& stream);

 private:
  struct Pending {
    Span span;
    std::shared_ptr<device::Event> start;
    std::shared_ptr<device::Event> end;
  };

  Stopwatch clock_;
  Mutex mutex_;
  std::vector<Span> spans_ GUARDED_BY(mutex_);
  std::vector<Pending> pending_;
};

}  // namespace tidemill::engine

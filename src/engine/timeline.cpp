#include "engine/timeline.h"

#include <utility>

namespace tidemill::engine {

void Timeline::add(std::string_view track, std::string_view name, size_t block, double start) {
  add({track, name, block, start, now()});
}

void Timeline::add(const Span& span) {
  const MutexLock lock(mutex_);
  spans_.push_back(span);
}

std::vector<Span> Timeline::take() {
  const MutexLock lock(mutex_);
  return std::exchange(spans_, {});
}

void Timeline::add(std::string_view track, std::string_view name, size_t block,
                   std::shared_ptr<device::Event> start, std::shared_ptr<device::Event> end) {
  pending_.push_back({{track, name, block}, std::move(start), std::move(end)});
}

void Timeline::settle(device::Stream& stream) {
  // An event that the host has just seen pass ties the device's clock to ours.
  const auto anchor = stream.record_timed();
  anchor->synchronize();
  const double time = now();
  const MutexLock lock(mutex_);
  for (Pending& work : std::exchange(pending_, {})) {
    work.span.start = time - anchor->seconds_since(*work.start);
    work.span.end = time - anchor->seconds_since(*work.end);
    spans_.push_back(work.span);
  }
}

}  // namespace tidemill::engine

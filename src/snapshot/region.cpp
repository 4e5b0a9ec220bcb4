#include "snapshot/region.h"

#include "base/stopwatch.h"

namespace tidemill::snapshot {

void Region::announce_write() {
  const MutexLock lock(mutex_);
  ++announced_;
}

double Region::begin_write() {
  std::vector<std::shared_ptr<Reader>> earlier;
  {
    const MutexLock lock(mutex_);
    std::erase_if(attached_, [&, finished = finished_](const Attached& entry) {
      if (entry.sees > finished) return false;
      if (auto reader = entry.reader.lock()) earlier.push_back(std::move(reader));
      return true;
    });
    if (!earlier.empty()) fenced_.assign(earlier.begin(), earlier.end());
  }
  if (earlier.empty()) return 0;
  const Stopwatch watch;
  for (const auto& reader : earlier) reader->fence();
  return watch.seconds();
}

void Region::report_delay(double seconds) {
  MutexLock lock(mutex_);
  const std::vector<std::weak_ptr<Reader>> fenced = fenced_;
  lock.unlock();
  for (const auto& each : fenced) {
    if (const auto reader = each.lock()) reader->delayed(seconds);
  }
}

void Region::end_write(const std::exception_ptr& error) {
  const MutexLock lock(mutex_);
  error_ = error;
  const uint64_t finished = ++finished_;
  std::erase_if(attached_, [&](const Attached& entry) {
    // A failed write also spoils what the readers of later writes would see.
    const bool due = error ? entry.sees >= finished : entry.sees == finished;
    if (const auto reader = entry.reader.lock(); reader && due) reader->ready(error);
    return due && error;
  });
}

void Region::attach(const std::shared_ptr<Reader>& reader) {
  const MutexLock lock(mutex_);
  std::erase_if(attached_, [](const Attached& entry) { return entry.reader.expired(); });
  attached_.push_back({reader, announced_});
  if (announced_ == finished_) reader->ready(error_);
}

}  // namespace tidemill::snapshot

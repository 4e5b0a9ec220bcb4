// Tells background work when to wait and when to give up. Thread-safe.
#pragma once

#include <memory>

#include "base/mutex.h"
#include "tidemill/error.h"

namespace tidemill::rewrite {

class Stopped : public Error {
 public:
  using Error::Error;
};

class Pace : public std::enable_shared_from_this<Pace> {
 public:
  // The work waits for as long as the result is held, unless it is urgent.
  std::shared_ptr<void> pause();
  void set_urgent(bool urgent);
  void stop();

  // For the work. Both throw Stopped.
  void proceed();
  void sleep(double seconds);

 private:
  void throw_if_stopped() const REQUIRES(mutex_);

  Mutex mutex_;
  Condition changed_;
  size_t pauses_ GUARDED_BY(mutex_) = 0;
  bool urgent_ GUARDED_BY(mutex_) = false;
  bool stopped_ GUARDED_BY(mutex_) = false;
};

}  // namespace tidemill::rewrite

// The standard mutex, lock and condition variable, with the annotations that let clang check their use
// (https://clang.llvm.org/docs/ThreadSafetyAnalysis.html). Other compilers see the plain classes.
//
//   Mutex mutex_;
//   Condition changed_;
//   bool done_ GUARDED_BY(mutex_) = false;
//   void finish() REQUIRES(mutex_);
//
//   const MutexLock lock(mutex_);
//   while (!done_) changed_.wait(mutex_);
//
// Clang checks a lambda as a function of its own, with no lock held, so waits are loops, not predicates.
#pragma once

#include <chrono>
#include <condition_variable>
#include <mutex>

#ifdef __clang__
#define TIDEMILL_LOCKING(annotation) __attribute__((annotation))
#else
#define TIDEMILL_LOCKING(annotation)
#endif

// A field of a nested struct names its owner's mutex as `&Owner::mutex_`.
#define GUARDED_BY(mutex) TIDEMILL_LOCKING(guarded_by(mutex))
// For a pointer whose target is guarded.
#define PT_GUARDED_BY(mutex) TIDEMILL_LOCKING(pt_guarded_by(mutex))
// The caller holds the mutex.
#define REQUIRES(...) TIDEMILL_LOCKING(requires_capability(__VA_ARGS__))
// The caller must not hold the mutex.
#define EXCLUDES(...) TIDEMILL_LOCKING(locks_excluded(__VA_ARGS__))

namespace tidemill {

class TIDEMILL_LOCKING(capability("mutex")) Mutex {
 public:
  void lock() TIDEMILL_LOCKING(acquire_capability()) { mutex_.lock(); }
  void unlock() TIDEMILL_LOCKING(release_capability()) { mutex_.unlock(); }

 private:
  friend class Condition;
  std::mutex mutex_;
};

// Holds a mutex until the end of the scope, except between `unlock` and `lock`.
class TIDEMILL_LOCKING(scoped_lockable) MutexLock {
 public:
  explicit MutexLock(Mutex& mutex) TIDEMILL_LOCKING(acquire_capability(mutex)) : lock_(mutex) {}
  MutexLock(const MutexLock&) = delete;
  MutexLock& operator=(const MutexLock&) = delete;
  ~MutexLock() TIDEMILL_LOCKING(release_capability()) = default;

  void lock() TIDEMILL_LOCKING(acquire_capability()) { lock_.lock(); }
  void unlock() TIDEMILL_LOCKING(release_capability()) { lock_.unlock(); }

 private:
  std::unique_lock<Mutex> lock_;
};

// A wait releases the mutex while it sleeps, and may end without a notification.
class Condition {
 public:
  void wait(Mutex& mutex) REQUIRES(mutex) {
    std::unique_lock lock(mutex.mutex_, std::adopt_lock);
    condition_.wait(lock);
    lock.release();
  }

  // False once the deadline has passed.
  template <typename Clock, typename Duration>
  bool wait_until(Mutex& mutex, std::chrono::time_point<Clock, Duration> deadline) REQUIRES(mutex) {
    std::unique_lock lock(mutex.mutex_, std::adopt_lock);
    const std::cv_status status = condition_.wait_until(lock, deadline);
    lock.release();
    return status == std::cv_status::no_timeout;
  }

  void notify_one() { condition_.notify_one(); }
  void notify_all() { condition_.notify_all(); }

 private:
  std::condition_variable condition_;
};

}  // namespace tidemill

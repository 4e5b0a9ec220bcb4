// Orders one writer of some host memory (a layer's optimizer update) with the checkpoints that read it in
// place. A checkpoint sees the memory as it is after every write announced before the save, and before any
// later one. Thread-safe.
//
//   training thread:  announce_write();
//   update thread:    begin_write();  ...change the memory...  end_write();
#pragma once

#include <cstdint>
#include <exception>
#include <memory>
#include <vector>

#include "base/mutex.h"

namespace tidemill::snapshot {

class Region {
 public:
  // One checkpoint's interest in the region.
  class Reader {
   public:
    virtual ~Reader() = default;
    // The memory now holds what this reader should see, or never will if `error` is set. Called once, with
    // the region locked.
    virtual void ready(const std::exception_ptr& error) noexcept = 0;
    // Returns once this reader no longer needs the memory.
    virtual void fence() noexcept = 0;
    // The writer was held up for that long by this reader's snapshots.
    virtual void delayed(double /*seconds*/) noexcept {}
  };

  // Promises one begin_write and end_write. Writes happen in the order announced.
  void announce_write();
  // Blocks until earlier checkpoints have read or staged the memory. Returns the seconds that took.
  double begin_write();
  // Tells the checkpoints that were fenced last that the write had to wait for their snapshots.
  void report_delay(double seconds);
  // Pass the cause if the write was left half done: checkpoints fail with it until another write has ended.
  void end_write(const std::exception_ptr& error = nullptr);

  void attach(const std::shared_ptr<Reader>& reader);

 private:
  struct Attached {
    std::weak_ptr<Reader> reader;
    uint64_t sees;  // The number of writes that come before this reader.
  };

  Mutex mutex_;
  uint64_t announced_ GUARDED_BY(mutex_) = 0;
  uint64_t finished_ GUARDED_BY(mutex_) = 0;
  std::vector<Attached> attached_ GUARDED_BY(mutex_);
  std::vector<std::weak_ptr<Reader>> fenced_ GUARDED_BY(mutex_);
  std::exception_ptr error_ GUARDED_BY(mutex_);
};

}  // namespace tidemill::snapshot

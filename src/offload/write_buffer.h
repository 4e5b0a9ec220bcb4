// Gathers writes of any size and order into whole segments, for loading and restoring. A segment that is
// written in full is never read, so a restore also repairs damage. Thread-safe. It holds memory, and refers
// to the arrays, only until `flush`.
#pragma once

#include <list>
#include <vector>

#include "offload/array.h"

namespace tidemill::offload {

class WriteBuffer {
 public:
  explicit WriteBuffer(size_t frames) : frames_(frames) {}

  // The bytes lie within the segment, at that offset in it.
  void write(Array& array, size_t segment, size_t offset, ConstBytes from);
  // Stores the segments that were written in part. Leaves none behind, even if it throws.
  void flush();

 private:
  struct Entry {
    Array* array;
    size_t segment;
    Bytes frame;
    // What has not been written yet.
    Ranges missing;
    size_t writers = 0;
    bool storing = false;
  };
  using Entries = std::list<Entry>;

  Entries::iterator open(Array& array, size_t segment) REQUIRES(mutex_);
  Entries::iterator find_idle() REQUIRES(mutex_);
  // Releases the mutex while it uses the disk.
  void store(Entries::iterator entry) REQUIRES(mutex_);

  const size_t frames_;
  Mutex mutex_;
  Condition changed_;
  Buffer memory_ GUARDED_BY(mutex_);
  std::vector<std::byte*> free_ GUARDED_BY(mutex_);
  Entries entries_ GUARDED_BY(mutex_);  // Oldest first.
};

}  // namespace tidemill::offload

// Serves reads of any size from whole, checked segments, and reads ahead. A checkpoint takes a tensor in
// tiles, and so comes back to each segment several times. Thread-safe.
#pragma once

#include <list>
#include <memory>
#include <span>
#include <unordered_map>
#include <vector>

#include "offload/io_threads.h"
#include "offload/version.h"

namespace tidemill::offload {

using Versions = std::span<const std::shared_ptr<const Version>>;

class ReadCache {
 public:
  static constexpr size_t kMostAhead = 8;

  // Takes the memory for that many segments at once, so that a save needs none.
  explicit ReadCache(size_t frames);

  // Copies from the first version, at that offset in it. The others are likely to be read next.
  void read(Versions versions, size_t offset, Bytes to);

 private:
  struct Entry {
    uint64_t id;
    std::byte* frame;
    Done loaded;
    size_t readers = 0;
    bool was_read = false;
  };
  using Entries = std::list<Entry>;

  // Starts to load the version unless it is there. Returns entries_.end() if every frame is busy.
  Entries::iterator find_or_load(const std::shared_ptr<const Version>& version) REQUIRES(mutex_);
  std::byte* take_frame() REQUIRES(mutex_);
  void forget(Entries::iterator entry) REQUIRES(mutex_);

  const Buffer memory_;
  const size_t ahead_;
  Mutex mutex_;
  Condition freed_;
  std::vector<std::byte*> free_ GUARDED_BY(mutex_);
  Entries entries_ GUARDED_BY(mutex_);  // In the order of their last use.
  std::unordered_map<uint64_t, Entries::iterator> by_id_ GUARDED_BY(mutex_);
  IoThreads threads_;  // Last, so that they end before the memory goes.
};

}  // namespace tidemill::offload

// Packs bytes from many threads into the pool's blocks, and streams full blocks to a file from its own
// thread, so that encoding and I/O overlap.
#pragma once

#include <deque>
#include <exception>
#include <thread>
#include <vector>

#include "base/mutex.h"
#include "snapshot/staging_pool.h"
#include "store/storage.h"

namespace tidemill::snapshot {

class Flush {
 public:
  Flush(store::WriteFile& file, StagingPool& pool);
  // Drops whatever `finish` has not written.
  ~Flush();

  // Returns the bytes' offset in the file. When the disk lags, this runs ahead into the blocks of the pool
  // that already take up room, or with `may_stage` into any, and then waits. Throws an earlier write's
  // failure.
  uint64_t append(ConstBytes bytes, bool may_stage = false);

  // These two come after every other thread's appends. The file is durable when `finish` returns.
  uint64_t size() const;
  void finish();

 private:
  // The next part of the file. Threads claim its bytes in order, and then copy into it side by side.
  struct Part {
    Block block;
    size_t claimed = 0;
    size_t copied = 0;
  };
  struct Claim {
    Part* part;
    Bytes room;
  };

  Claim claim(size_t most, bool may_stage) REQUIRES(append_mutex_);
  void fill(const Claim& claim, ConstBytes bytes);
  bool is_ready(const Part& part) const REQUIRES(mutex_);
  // Empty at the end of the file.
  std::vector<Part> take_ready_parts();
  void write_blocks();

  store::WriteFile& file_;
  StagingPool& pool_;

  // Keeps one append's bytes together, and may be held while waiting for the pool.
  mutable Mutex append_mutex_;
  uint64_t size_ GUARDED_BY(append_mutex_) = 0;

  Mutex mutex_;
  Condition changed_;
  std::deque<Part> parts_ GUARDED_BY(mutex_);
  bool closed_ GUARDED_BY(mutex_) = false;
  std::exception_ptr error_ GUARDED_BY(mutex_);

  std::thread writer_;
};

}  // namespace tidemill::snapshot

// Packs bytes from many threads into the pool's blocks, and streams full blocks to a file from its own
// thread, so that encoding and I/O overlap.
#pragma once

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

  // Returns the bytes' offset in the file. When the disk lags this waits, unless `may_stage` lets it run
  // ahead into the pool. Throws an earlier write's failure.
  uint64_t append(ConstBytes bytes, bool may_stage = false);

  // These two come after every other thread's appends. The file is durable when `finish` returns.
  uint64_t size() const;
  void finish();

 private:
  struct Filled {
    Block block;
    size_t size = 0;
  };

  void hand_over() REQUIRES(append_mutex_);
  void write_blocks();

  store::WriteFile& file_;
  StagingPool& pool_;

  mutable Mutex append_mutex_;
  Filled current_ GUARDED_BY(append_mutex_);
  uint64_t size_ GUARDED_BY(append_mutex_) = 0;

  Mutex mutex_;
  Condition changed_;
  std::vector<Filled> queue_ GUARDED_BY(mutex_);
  bool closed_ GUARDED_BY(mutex_) = false;
  std::exception_ptr error_ GUARDED_BY(mutex_);

  std::thread writer_;
};

}  // namespace tidemill::snapshot

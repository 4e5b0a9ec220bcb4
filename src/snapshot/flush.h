// Packs bytes from many threads into the pool's blocks, and streams full blocks to a file from its own
// thread, so that encoding and I/O overlap.
#pragma once

#include <condition_variable>
#include <exception>
#include <mutex>
#include <thread>
#include <vector>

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
  uint64_t size() const { return size_; }
  void finish();

 private:
  struct Filled {
    Block block;
    size_t size = 0;
  };

  void hand_over();
  void write_blocks();

  store::WriteFile& file_;
  StagingPool& pool_;

  std::mutex append_mutex_;
  Filled current_;
  uint64_t size_ = 0;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<Filled> queue_;
  bool closed_ = false;
  std::exception_ptr error_;

  std::thread writer_;
};

}  // namespace tidemill::snapshot

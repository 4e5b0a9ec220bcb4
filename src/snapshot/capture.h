// Hands each chunk of one save out of the live tensors exactly once: straight to an encoder if one gets there
// first, or through the staging pool when a fence cannot wait. Thread-safe.
//
// Chunks are grouped in sets by what must wait for them. The first failure ends the capture and wakes every
// waiter; even then a fence returns only once nobody is reading its memory. Tensors that have snapshots are
// read from those, so a fence copies none of them.
#pragma once

#include <atomic>
#include <deque>
#include <exception>
#include <memory>
#include <optional>
#include <vector>

#include "base/mutex.h"
#include "codec/batch/task.h"
#include "snapshot/request.h"
#include "snapshot/staging_pool.h"

namespace tidemill::snapshot {

struct ChunkId {
  uint32_t source = 0;
  uint32_t tile = 0;
};

// A chunk that no longer depends on the live tensor.
struct Captured {
  ChunkId id;
  ConstBytes bytes = {};
  Block block = nullptr;  // Holds the bytes, unless they are in the encoder's own buffer.
  codec::Form form = codec::Form::kValues;
  // Of the values, if a device's kernels read them.
  std::optional<uint64_t> checksum = {};
};

class Capture {
 public:
  // The sets of the tensors' Regions follow these.
  enum SetId : uint8_t { kEager, kLazy, kEagerOnDevice, kLazyOnDevice, kFirstRegion };

  Capture(Request request, std::shared_ptr<StagingPool> pool, size_t threads);

  StagingPool& pool() const { return *pool_; }
  const Request& request() const { return request_; }
  const codec::Tiling& tiling(size_t source) const { return tilings_[source]; }
  codec::ChunkShape shape(ChunkId id) const;
  const std::vector<ChunkId>& chunks(size_t set) const { return sets_[set].chunks; }
  size_t chunk_count() const { return chunk_count_; }
  uint64_t raw_bytes() const { return raw_bytes_; }
  // In the order of their sets.
  const std::vector<std::shared_ptr<Region>>& regions() const { return regions_; }

  // A Region's set is not read before this.
  void release(size_t set, const std::exception_ptr& error);

  // For encoders: waits for the next chunk, reading a live one into `buffer`. Empty when none is left.
  std::optional<Captured> next(std::byte* buffer);
  // Whether a fence would still have host memory to copy.
  bool reading_host() const { return unread_on_host_ > 0; }

  // For the device lane: runs `read`, after which the set's live memory is free, unless the capture has
  // failed. The lane stages every chunk of the set, then or later.
  void read_on_device(SetId set, const std::function<void()>& read);
  void stage(Captured chunk);

  // Returns once the set's live memory is no longer needed.
  void fence(size_t set) noexcept;
  // After the lazy sets are read: fails the capture if one of their tensors changed. Only the first call
  // checks.
  void verify() noexcept;
  // After the encoders have stopped: waits until no live memory is in use, and lets go of the caller's
  // objects.
  void end() noexcept;

  void fail(const std::exception_ptr& error) noexcept;
  bool failed() const { return failed_; }
  void throw_if_failed();
  [[noreturn]] static void throw_changed(const std::string& name);

 private:
  struct Set {
    std::vector<ChunkId> chunks;
    bool from_snapshots = false;
    // Changed with the mutex held, and atomic because the pool asks `claimed` under its own lock.
    std::atomic<size_t> next = 0;
    size_t reading GUARDED_BY(&Capture::mutex_) = 0;
    bool released GUARDED_BY(&Capture::mutex_) = true;

    bool claimed() const { return next == chunks.size(); }
  };

  void take_snapshots(const Set& set) REQUIRES(mutex_);
  ChunkId claim(Set& set) REQUIRES(mutex_);
  void read(Set& set, ChunkId id, std::byte* out) EXCLUDES(mutex_);
  void end_reading(Set& set, const std::exception_ptr& error);
  void count_delivery() REQUIRES(mutex_);
  bool stage_one(Set& set);
  Block block_for_fence(const std::function<bool()>& cancelled) EXCLUDES(mutex_);
  bool watched(const Source& source) const;
  // Encoders stand aside while a fence copies, since the caller is waiting for that and needs the cores and
  // the memory bus. They go on when one of its threads waits for the pool, which only they can drain.
  bool encoders_stand_aside() const REQUIRES(mutex_) { return copying_fences_ > 0 && waiting_for_pool_ == 0; }

  Request request_;
  const std::shared_ptr<StagingPool> pool_;
  const size_t threads_;
  std::vector<codec::Tiling> tilings_;
  std::vector<uint64_t> samples_;
  // For each source, how many of its tiles are still to be read.
  std::vector<std::atomic<uint64_t>> unread_tiles_;
  std::vector<std::shared_ptr<Region>> regions_;
  std::deque<Set> sets_;
  size_t chunk_count_ = 0;
  uint64_t raw_bytes_ = 0;

  Mutex mutex_;
  Condition changed_;
  std::deque<Captured> staged_ GUARDED_BY(mutex_);
  size_t undelivered_ GUARDED_BY(mutex_) = 0;
  size_t copying_fences_ GUARDED_BY(mutex_) = 0;
  size_t waiting_for_pool_ GUARDED_BY(mutex_) = 0;
  std::atomic<size_t> unread_on_host_ = 0;
  // Fences fill one block after another. The reference is weak so that a drained block is not held back.
  std::weak_ptr<std::byte> open_block_ GUARDED_BY(mutex_);
  size_t open_block_used_ GUARDED_BY(mutex_) = 0;
  std::exception_ptr error_ GUARDED_BY(mutex_);
  std::atomic<bool> failed_ = false;

  Mutex verify_mutex_;
  bool verified_ GUARDED_BY(verify_mutex_) = false;
};

}  // namespace tidemill::snapshot

// The bounded, reused memory between the live tensors and the file: equal blocks, cut from large slabs,
// which take up room only once they are used or pinned.
// Thread-safe. A block returns to the pool with its last reference, and the pool outlives its blocks.
#pragma once

#include <array>
#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <queue>
#include <vector>

#include "base/buffer.h"
#include "base/mutex.h"
#include "device/device.h"
#include "device/work_queue.h"

namespace tidemill::snapshot {

using Block = std::shared_ptr<std::byte>;

class StagingPool {
 public:
  // Each stage that others wait for has a few blocks of its own beyond the limit, so that copies made by a
  // fence can never hold up the work that frees them.
  enum Use : uint8_t {
    kFence,   // Has no reserve.
    kDevice,  // Chunks arriving from a device.
    kOutput,  // Chunks on their way to the file.
  };

  // A block holds at least one chunk of any size.
  explicit StagingPool(uint64_t most_bytes);

  size_t block_bytes() const { return block_bytes_; }
  uint64_t allocated_bytes() const;

  // The limit starts at one block, and rises to fit a state of this size, within `most_bytes`.
  void make_room_for(uint64_t bytes);

  // Waits for a block. With `resident_only`, that is one of the use's own or one that already takes up room.
  // Returns null once `cancelled` holds, which is asked with the pool locked, and again after each `wake`.
  Block acquire(Use use, bool resident_only = false, const std::function<bool()>& cancelled = nullptr);
  void wake();
  // Null where `acquire` would wait.
  Block try_acquire(Use use);

  // Starts to pin, on a thread of the pool's own, the blocks that this many bytes from a device will fill.
  // Pinning is many times slower than the link, so it is done once, and begins before anybody waits for it.
  void pin_ahead(uint64_t bytes, const std::shared_ptr<device::Device>& device);
  // Returns once the block is pinned, or the system has refused.
  void await_pinning(const Block& block, const std::shared_ptr<device::Device>& device);
  // The same for all that was asked for.
  void await_all_pinning() noexcept;

 private:
  struct Slab {
    Buffer memory;
    // The index of the block after its last.
    size_t end;
    // Set once pinning is asked for.
    std::shared_ptr<device::Device> device GUARDED_BY(&StagingPool::mutex_) = nullptr;
    device::WorkQueue::Ticket pinned GUARDED_BY(&StagingPool::mutex_) = 0;
    device::Memory pinning = nullptr;
  };
  struct Place {
    Slab* slab;
    std::byte* data;
  };
  struct Lease;

  bool available(Use use, bool resident_only) REQUIRES(mutex_);
  void add_slab(size_t blocks_wanted) REQUIRES(mutex_);
  void start_pinning(Slab& slab, const std::shared_ptr<device::Device>& device) REQUIRES(mutex_);
  Lease take(Use use) REQUIRES(mutex_);

  const size_t block_bytes_;
  const size_t most_blocks_;

  mutable Mutex mutex_;
  Condition changed_;
  size_t limit_ GUARDED_BY(mutex_) = 1;
  std::array<size_t, 3> used_ GUARDED_BY(mutex_){};
  std::deque<Slab> slabs_ GUARDED_BY(mutex_);
  std::vector<Place> places_ GUARDED_BY(mutex_);
  // The lowest index goes first, so the blocks in use are those already touched, and the first to be pinned.
  std::priority_queue<size_t, std::vector<size_t>, std::greater<>> free_ GUARDED_BY(mutex_);
  size_t touched_ GUARDED_BY(mutex_) = 0;

  // Last, so that its work ends before the slabs go.
  std::optional<device::WorkQueue> pinner_ GUARDED_BY(mutex_);
};

}  // namespace tidemill::snapshot

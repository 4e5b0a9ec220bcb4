// The bounded, reused memory between the live tensors and the file: equal blocks, allocated as needed.
// Thread-safe. A block returns to the pool with its last reference, and the pool outlives its blocks.
#pragma once

#include <array>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "base/buffer.h"
#include "device/device.h"

namespace tidemill::snapshot {

using Block = std::shared_ptr<std::byte>;

// Null at the limit on locked memory. Copies still work then, more slowly.
device::Memory try_pin(device::Device& device, Bytes memory);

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

  // Waits for a block; with `reserve_only`, for one of the use's own. Returns null once `cancelled` holds,
  // which is asked with the pool locked, and again after each `wake`.
  Block acquire(Use use, bool reserve_only = false, const std::function<bool()>& cancelled = nullptr);
  void wake();
  // Null where `acquire` would wait.
  Block try_acquire(Use use);

  // Page-locks the block, once in its life.
  void pin(const Block& block, const std::shared_ptr<device::Device>& device);

 private:
  struct Slab {
    Buffer memory;
    bool pin_tried = false;
    std::shared_ptr<device::Device> device;
    device::Memory pinning;
  };
  struct Return;

  bool available(Use use, bool reserve_only) const;
  Block take(Use use, std::unique_lock<std::mutex>& lock);

  const size_t block_bytes_;
  const size_t most_blocks_;

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  size_t limit_ = 1;
  std::array<size_t, 3> used_{};
  std::vector<std::unique_ptr<Slab>> free_;
  size_t allocated_ = 0;
};

}  // namespace tidemill::snapshot

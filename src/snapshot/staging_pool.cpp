#include "snapshot/staging_pool.h"

#include <algorithm>

#include "codec/chunk.h"
#include "codec/tiling.h"
#include "store/storage.h"

namespace tidemill::snapshot {
namespace {

// A block is some whole tiles and a page more, which leaves room for the headers of as many chunks.
constexpr size_t kMostTilesPerBlock = 4;
constexpr std::array<size_t, 3> kReserve = {0, 1, 4};

size_t choose_block_bytes(uint64_t most_bytes) {
  const size_t tiles = std::clamp<uint64_t>(most_bytes / codec::kMaxTileBytes, 1, kMostTilesPerBlock);
  return tiles * codec::kMaxTileBytes + store::kDirectAlignment;
}

}  // namespace

struct StagingPool::Return {
  StagingPool* pool;
  Use use;
  Slab* slab;

  void operator()(std::byte* /*data*/) const {
    const std::lock_guard lock(pool->mutex_);
    pool->free_.emplace_back(slab);
    --pool->used_[use];
    pool->changed_.notify_all();
  }
};

StagingPool::StagingPool(uint64_t most_bytes)
    : block_bytes_(choose_block_bytes(most_bytes)), most_blocks_(most_bytes / block_bytes_) {}

uint64_t StagingPool::allocated_bytes() const {
  const std::lock_guard lock(mutex_);
  return allocated_ * block_bytes_;
}

void StagingPool::make_room_for(uint64_t bytes) {
  const std::lock_guard lock(mutex_);
  limit_ = std::max(limit_, std::min(ceil_div(bytes, block_bytes_), most_blocks_));
  changed_.notify_all();
}

bool StagingPool::available(Use use, bool reserve_only) const {
  if (used_[use] < kReserve[use]) return true;
  size_t shared = 0;
  for (size_t each = 0; each < used_.size(); ++each)
    shared += used_[each] - std::min(used_[each], kReserve[each]);
  return !reserve_only && shared < limit_;
}

Block StagingPool::acquire(Use use, bool reserve_only, const std::function<bool()>& cancelled) {
  std::unique_lock lock(mutex_);
  for (;; changed_.wait(lock)) {
    if (cancelled && cancelled()) return nullptr;
    if (available(use, reserve_only)) return take(use, lock);
  }
}

Block StagingPool::try_acquire(Use use) {
  std::unique_lock lock(mutex_);
  return available(use, false) ? take(use, lock) : nullptr;
}

Block StagingPool::take(Use use, std::unique_lock<std::mutex>& lock) {
  if (free_.empty()) {
    auto slab = std::make_unique<Slab>();
    slab->memory = Buffer(block_bytes_);
    slab->memory.keep_from_children();
    free_.push_back(std::move(slab));
    ++allocated_;
  }
  Slab* slab = free_.back().release();
  free_.pop_back();
  ++used_[use];
  lock.unlock();
  return {slab->memory.data(), Return{this, use, slab}};
}

void StagingPool::wake() {
  const std::lock_guard lock(mutex_);
  changed_.notify_all();
}

void StagingPool::pin(const Block& block, const std::shared_ptr<device::Device>& device) {
  Slab& slab = *std::get_deleter<Return>(block)->slab;
  if (std::exchange(slab.pin_tried, true)) return;
  slab.device = device;
  slab.pinning = try_pin(*device, slab.memory.bytes());
}

device::Memory try_pin(device::Device& device, Bytes memory) {
  try {
    return device.pin(memory);
  } catch (const Error&) {
    return nullptr;
  }
}

}  // namespace tidemill::snapshot

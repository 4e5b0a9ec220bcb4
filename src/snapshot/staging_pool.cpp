#include "snapshot/staging_pool.h"

#include <algorithm>
#include <numeric>

#include "base/machine.h"
#include "codec/chunk.h"
#include "codec/tiling.h"
#include "store/storage.h"

namespace tidemill::snapshot {
namespace {

// A block is some whole tiles and a page more, which leaves room for the headers of as many chunks.
constexpr size_t kMostTilesPerBlock = 4;
constexpr size_t kMostBlocksPerSlab = 64;
// Under a limit on address space, this is left for the threads and buffers of the save itself.
constexpr uint64_t kSpareAddressSpace = uint64_t{256} << 20;
constexpr std::array<size_t, 3> kReserve = {0, 1, 4};
constexpr size_t kAllReserves = std::accumulate(kReserve.begin(), kReserve.end(), size_t{0});

size_t choose_block_bytes(uint64_t most_bytes) {
  const size_t tiles = std::clamp<uint64_t>(most_bytes / codec::kMaxTileBytes, 1, kMostTilesPerBlock);
  return tiles * codec::kMaxTileBytes + store::kDirectAlignment;
}

}  // namespace

// The deleter of a block.
struct StagingPool::Lease {
  StagingPool* pool;
  Use use;
  size_t index;
  std::byte* data;

  // If this fails to allocate, it returns the block to the pool, which takes the lock.
  Block share() const EXCLUDES(pool->mutex_) { return {data, *this}; }

  void operator()(std::byte* /*data*/) const {
    const MutexLock lock(pool->mutex_);
    pool->free_.push(index);
    --pool->used_[use];
    pool->changed_.notify_all();
  }
};

StagingPool::StagingPool(uint64_t most_bytes)
    : block_bytes_(choose_block_bytes(most_bytes)), most_blocks_(most_bytes / block_bytes_) {}

uint64_t StagingPool::allocated_bytes() const {
  const MutexLock lock(mutex_);
  return touched_ * block_bytes_;
}

void StagingPool::make_room_for(uint64_t bytes) {
  const MutexLock lock(mutex_);
  limit_ = std::max(limit_, std::min(ceil_div(bytes, block_bytes_), most_blocks_));
  changed_.notify_all();
}

bool StagingPool::available(Use use, bool resident_only) {
  if (used_[use] < kReserve[use]) return true;
  size_t shared = 0;
  for (size_t each = 0; each < used_.size(); ++each)
    shared += used_[each] - std::min(used_[each], kReserve[each]);
  // The reserves must stay mapped beside the shared blocks, in case no more can be.
  if (resident_only) return shared < limit_ && shared + kAllReserves < touched_;
  if (shared < limit_ && places_.size() <= shared + kAllReserves) add_slab(limit_ + kAllReserves);
  return shared < limit_;
}

Block StagingPool::acquire(Use use, bool resident_only, const std::function<bool()>& cancelled) {
  MutexLock lock(mutex_);
  for (;; changed_.wait(mutex_)) {
    if (cancelled && cancelled()) return nullptr;
    if (available(use, resident_only)) break;
  }
  const Lease lease = take(use);
  lock.unlock();
  return lease.share();
}

Block StagingPool::try_acquire(Use use) {
  MutexLock lock(mutex_);
  if (!available(use, false)) return nullptr;
  const Lease lease = take(use);
  lock.unlock();
  return lease.share();
}

void StagingPool::add_slab(size_t blocks_wanted) {
  const uint64_t left = address_space_left();
  // One shared block and the reserves are the least that a save can do with.
  const size_t least = kAllReserves + 1 - std::min(kAllReserves + 1, places_.size());
  const size_t fit = std::max<size_t>(least, (left - std::min(left, kSpareAddressSpace)) / block_bytes_);
  const size_t count = std::min({kMostBlocksPerSlab, blocks_wanted - places_.size(), fit});
  if (count == 0) {
    // A save then waits for the writer, as when the pool is full.
    limit_ = places_.size() - kAllReserves;
    return;
  }
  Buffer memory(count * block_bytes_);
  memory.keep_from_children();
  Slab& slab = slabs_.emplace_back(Slab{std::move(memory), places_.size() + count});
  for (size_t i = 0; i < count; ++i) {
    free_.push(places_.size());
    places_.push_back({&slab, slab.memory.data() + i * block_bytes_});
  }
}

StagingPool::Lease StagingPool::take(Use use) {
  if (free_.empty()) add_slab(limit_ + kAllReserves);
  const size_t index = free_.top();
  free_.pop();
  touched_ = std::max(touched_, index + 1);
  ++used_[use];
  return {this, use, index, places_[index].data};
}

void StagingPool::wake() {
  const MutexLock lock(mutex_);
  changed_.notify_all();
}

void StagingPool::start_pinning(Slab& slab, const std::shared_ptr<device::Device>& device) {
  if (slab.device) return;
  if (!pinner_) pinner_.emplace();
  slab.pinned = pinner_->push([&slab, device] {
    // The driver holds up other threads' calls while it pins, so it should find the pages ready.
    slab.memory.populate();
    slab.pinning = device->pin(slab.memory.bytes());
  });
  slab.device = device;
  touched_ = std::max(touched_, slab.end);
}

void StagingPool::pin_ahead(uint64_t bytes, const std::shared_ptr<device::Device>& device) {
  const MutexLock lock(mutex_);
  const size_t wanted = std::min<size_t>(ceil_div(bytes, block_bytes_), limit_) + kAllReserves;
  for (size_t index = 0; index < wanted; index = places_[index].slab->end) {
    if (index == places_.size()) add_slab(wanted);
    if (index == places_.size()) break;
    start_pinning(*places_[index].slab, device);
  }
}

void StagingPool::await_pinning(const Block& block, const std::shared_ptr<device::Device>& device) {
  MutexLock lock(mutex_);
  Slab& slab = *places_[std::get_deleter<Lease>(block)->index].slab;
  start_pinning(slab, device);
  const device::WorkQueue::Ticket pinned = slab.pinned;
  device::WorkQueue& pinner = *pinner_;
  lock.unlock();
  pinner.wait(pinned);
}

void StagingPool::await_all_pinning() noexcept {
  MutexLock lock(mutex_);
  if (!pinner_) return;
  device::WorkQueue& pinner = *pinner_;
  lock.unlock();
  try {
    pinner.wait_for_all();
  } catch (const std::exception&) {
    // A slab that is not pinned still works.
  }
}

}  // namespace tidemill::snapshot

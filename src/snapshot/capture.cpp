#include "snapshot/capture.h"

#include <algorithm>
#include <map>

#include "base/dtype.h"
#include "base/fail.h"
#include "base/parallel.h"
#include "store/sink.h"

namespace tidemill::snapshot {
namespace {

// Below this, a fence is over before more threads could wake.
constexpr size_t kSmallestParallelFence = 8;
constexpr size_t kStagedAlignment = 64;

bool is_device_set(size_t set) {
  return set == Capture::kEagerOnDevice || set == Capture::kLazyOnDevice;
}

}  // namespace

Capture::Capture(Request request, std::shared_ptr<StagingPool> pool, size_t threads)
    : request_(std::move(request)),
      pool_(std::move(pool)),
      threads_(threads),
      samples_(request_.sources.size()),
      unread_tiles_(request_.sources.size()),
      sets_(kFirstRegion) {
  std::map<std::pair<const Region*, bool>, size_t> set_of_region;
  tilings_.reserve(request_.sources.size());
  for (uint32_t index = 0; index < request_.sources.size(); ++index) {
    const Source& source = request_.sources[index];
    const LiveTensor& tensor = source.tensor;
    raw_bytes_ += byte_size(tensor.view.dtype, tensor.view.shape);

    size_t set = source.lazy ? kLazy : kEager;
    if (tensor.region) {
      const bool has_snapshots = tensor.backing && tensor.backing->has_snapshots();
      const auto [found, is_new] =
          set_of_region.try_emplace({tensor.region.get(), has_snapshots}, sets_.size());
      if (is_new) {
        regions_.push_back(tensor.region);
        sets_.emplace_back().released = false;
        sets_.back().from_snapshots = has_snapshots;
      }
      set = found->second;
    } else if (tensor.on_device()) {
      set = source.lazy ? kLazyOnDevice : kEagerOnDevice;
    }
    if (watched(source)) samples_[index] = sample(tensor);

    const uint64_t count = tilings_.emplace_back(tensor.tiling()).count();
    for (uint32_t tile = 0; tile < count; ++tile) sets_[set].chunks.push_back({index, tile});
    chunk_count_ += count;
    unread_tiles_[index] = count;
    if (!tensor.on_device() && !sets_[set].from_snapshots) unread_on_host_ += count;
  }
  undelivered_ = chunk_count_;
}

bool Capture::watched(const Source& source) const {
  return source.lazy && !source.tensor.region && !source.tensor.on_device();
}

codec::ChunkShape Capture::shape(ChunkId id) const {
  const codec::Tile tile = tilings_[id.source].tile(id.tile);
  return {request_.sources[id.source].tensor.view.dtype, tile.rows, tile.cols};
}

void Capture::release(size_t set, const std::exception_ptr& error) {
  if (error) fail(error);
  try {
    const MutexLock lock(mutex_);
    if (sets_[set].from_snapshots && !failed_) take_snapshots(sets_[set]);
    sets_[set].released = true;
    changed_.notify_all();
  } catch (...) {
    fail(std::current_exception());
  }
}

void Capture::take_snapshots(const Set& set) {
  for (const ChunkId id : set.chunks) {
    std::shared_ptr<Backing>& backing = request_.sources[id.source].tensor.backing;
    if (id.tile == 0) backing = backing->snapshot();
  }
}

ChunkId Capture::claim(Set& set) {
  ++set.reading;
  if (!set.from_snapshots) --unread_on_host_;
  const ChunkId id = set.chunks[set.next++];
  if (set.claimed()) pool_->wake();  // A fence may be waiting for room that it no longer needs.
  return id;
}

void Capture::read(Set& set, ChunkId id, std::byte* out) {
  std::exception_ptr error;
  try {
    Source& source = request_.sources[id.source];
    source.tensor.read_tile(tilings_[id.source], tilings_[id.source].tile(id.tile), out);
    if (watched(source) && sample(source.tensor) != samples_[id.source]) throw_changed(source.name);
    // An update may be waiting for the snapshot's space.
    if (set.from_snapshots && --unread_tiles_[id.source] == 0) source.tensor.backing = nullptr;
  } catch (...) {
    error = std::current_exception();
  }
  end_reading(set, error);
}

void Capture::end_reading(Set& set, const std::exception_ptr& error) {
  if (error) fail(error);
  const MutexLock lock(mutex_);
  if (--set.reading == 0 && (set.claimed() || failed_)) changed_.notify_all();
}

void Capture::count_delivery() {
  if (--undelivered_ == 0) changed_.notify_all();
}

std::optional<Captured> Capture::next(std::byte* buffer) {
  MutexLock lock(mutex_);
  for (; undelivered_ > 0 && !failed_; changed_.wait(mutex_)) {
    if (encoders_stand_aside()) continue;
    // Staged chunks go first, since that frees the pool.
    if (!staged_.empty()) {
      Captured chunk = std::move(staged_.front());
      staged_.pop_front();
      count_delivery();
      return chunk;
    }
    for (size_t index = 0; index < sets_.size(); ++index) {
      Set& set = sets_[index];
      if (is_device_set(index) || !set.released || set.claimed()) continue;
      const ChunkId id = claim(set);
      count_delivery();
      lock.unlock();
      read(set, id, buffer);
      return Captured{id, {buffer, shape(id).bytes()}};
    }
  }
  return std::nullopt;
}

void Capture::stage(Captured chunk) {
  const MutexLock lock(mutex_);
  if (failed_) return;
  staged_.push_back(std::move(chunk));
  if (!encoders_stand_aside()) changed_.notify_all();
}

Block Capture::block_for_fence(const std::function<bool()>& cancelled) {
  if (Block block = pool_->try_acquire(StagingPool::kFence)) return block;
  MutexLock lock(mutex_);
  ++waiting_for_pool_;
  changed_.notify_all();
  lock.unlock();
  // If this throws, the capture fails and the count no longer matters.
  Block block = pool_->acquire(StagingPool::kFence, false, cancelled);
  lock.lock();
  --waiting_for_pool_;
  return block;
}

// Returns false when the set has nothing left to copy.
bool Capture::stage_one(Set& set) {
  const auto over = [&] { return failed_ || set.claimed(); };
  Block spare;
  MutexLock lock(mutex_);
  while (!over()) {
    const size_t size = shape(set.chunks[set.next]).bytes();
    Block block = open_block_used_ + size <= pool_->block_bytes() ? open_block_.lock() : nullptr;
    if (!block && spare) {
      open_block_ = block = spare;
      open_block_used_ = 0;
    }
    if (block) {
      std::byte* out = block.get() + open_block_used_;
      open_block_used_ += round_up(size, kStagedAlignment);
      const ChunkId id = claim(set);
      lock.unlock();
      read(set, id, out);
      stage({id, {out, size}, std::move(block)});
      return true;
    }
    lock.unlock();
    spare = block_for_fence(over);
    lock.lock();
  }
  return false;
}

void Capture::read_on_device(SetId set_id, const std::function<void()>& read) {
  Set& set = sets_[set_id];
  {
    const MutexLock lock(mutex_);
    if (failed_ || set.claimed()) return;
    set.next = set.chunks.size();
    ++set.reading;
  }
  std::exception_ptr error;
  try {
    read();
  } catch (...) {
    error = std::current_exception();
  }
  end_reading(set, error);
}

void Capture::fence(size_t set_id) noexcept {
  Set& set = sets_[set_id];
  MutexLock lock(mutex_);
  while (!set.released && !failed_) changed_.wait(mutex_);
  if (set.from_snapshots) return;
  if (!is_device_set(set_id) && !set.claimed()) {
    const size_t threads = set.chunks.size() - set.next < kSmallestParallelFence ? 1 : threads_;
    ++copying_fences_;
    lock.unlock();
    try {
      parallel_for(threads, threads, [&](size_t, size_t) {
        while (stage_one(set)) {
        }
      });
    } catch (...) {
      fail(std::current_exception());
    }
    lock.lock();
    --copying_fences_;
    changed_.notify_all();
  }
  while (set.reading > 0 || !(set.claimed() || failed_)) changed_.wait(mutex_);
}

void Capture::verify() noexcept {
  const MutexLock lock(verify_mutex_);
  if (std::exchange(verified_, true) || failed_) return;
  try {
    // The caller's check comes first: it can tell that memory has moved, where sampling would crash.
    if (request_.find_changed) {
      if (const std::string name = request_.find_changed(); !name.empty()) throw_changed(name);
    }
    for (size_t index = 0; index < samples_.size(); ++index) {
      const Source& source = request_.sources[index];
      if (watched(source) && sample(source.tensor) != samples_[index]) throw_changed(source.name);
    }
  } catch (...) {
    fail(std::current_exception());
  }
}

void Capture::end() noexcept {
  for (size_t set = 0; set < sets_.size(); ++set) fence(set);
  verify();
  request_.find_changed = nullptr;
  for (Source& source : request_.sources) {
    if (source.tensor.backing) source.tensor.backing = nullptr;  // A snapshot must go before its owner.
    source.tensor.owner = nullptr;
  }
}

void Capture::fail(const std::exception_ptr& error) noexcept {
  const MutexLock lock(mutex_);
  if (!error_) error_ = error;
  failed_ = true;
  staged_.clear();
  changed_.notify_all();
  pool_->wake();
}

void Capture::throw_if_failed() {
  const MutexLock lock(mutex_);
  if (error_) std::rethrow_exception(error_);
}

void Capture::throw_changed(const std::string& name) {
  tidemill::fail<store::Discarded>(
      "{} was written to while it was being saved; call fence() before changing it outside an optimizer step",
      name);
}

}  // namespace tidemill::snapshot

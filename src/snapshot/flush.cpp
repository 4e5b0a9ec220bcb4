#include "snapshot/flush.h"

#include <algorithm>
#include <cstring>

namespace tidemill::snapshot {
namespace {

// Enough to keep a disk's queue deep, and few enough that blocks come back to the pool steadily.
constexpr size_t kMostBlocksPerWrite = 8;

}  // namespace

Flush::Flush(store::WriteFile& file, StagingPool& pool)
    : file_(file), pool_(pool), writer_([this] { write_blocks(); }) {}

Flush::~Flush() {
  if (!writer_.joinable()) return;
  {
    const MutexLock lock(mutex_);
    parts_.clear();
    closed_ = true;
  }
  changed_.notify_all();
  writer_.join();
}

uint64_t Flush::append(ConstBytes bytes, bool may_stage) {
  MutexLock lock(append_mutex_);
  const uint64_t offset = size_;
  if (bytes.empty()) return offset;
  Claim last = claim(bytes.size(), may_stage);
  while (last.room.size() < bytes.size()) {
    // The next block may have to wait until this one is written.
    fill(last, bytes);
    bytes = bytes.subspan(last.room.size());
    last = claim(bytes.size(), may_stage);
  }
  lock.unlock();
  fill(last, bytes);
  return offset;
}

Flush::Claim Flush::claim(size_t most, bool may_stage) {
  const size_t start = size_ % pool_.block_bytes();
  Block block = start == 0 ? pool_.acquire(StagingPool::kOutput, !may_stage) : nullptr;
  const MutexLock lock(mutex_);
  if (error_) std::rethrow_exception(error_);
  if (block) parts_.push_back({std::move(block)});
  Part& part = parts_.back();
  const size_t size = std::min(most, pool_.block_bytes() - start);
  part.claimed += size;
  size_ += size;
  return {&part, {part.block.get() + start, size}};
}

void Flush::fill(const Claim& claim, ConstBytes bytes) {
  std::memcpy(claim.room.data(), bytes.data(), claim.room.size());
  const MutexLock lock(mutex_);
  claim.part->copied += claim.room.size();
  if (error_ && claim.part->copied == claim.part->claimed) claim.part->block = nullptr;
  if (is_ready(*claim.part)) changed_.notify_all();
}

uint64_t Flush::size() const {
  const MutexLock lock(append_mutex_);
  return size_;
}

void Flush::finish() {
  {
    const MutexLock lock(mutex_);
    closed_ = true;
  }
  changed_.notify_all();
  writer_.join();
  const MutexLock lock(mutex_);
  if (error_) std::rethrow_exception(error_);
  file_.finish();
}

bool Flush::is_ready(const Part& part) const {
  return closed_ || part.copied == pool_.block_bytes();
}

std::vector<Flush::Part> Flush::take_ready_parts() {
  const MutexLock lock(mutex_);
  while (!closed_ && (parts_.empty() || !is_ready(parts_.front()))) changed_.wait(mutex_);
  std::vector<Part> ready;
  for (; ready.size() < kMostBlocksPerWrite && !parts_.empty() && is_ready(parts_.front());
       parts_.pop_front())
    ready.push_back(std::move(parts_.front()));
  return ready;
}

void Flush::write_blocks() {
  try {
    for (;;) {
      const std::vector<Part> parts = take_ready_parts();
      if (parts.empty()) return;
      std::vector<ConstBytes> blocks;
      blocks.reserve(parts.size());
      for (const Part& part : parts) blocks.emplace_back(part.block.get(), part.copied);
      file_.append(blocks);
    }
  } catch (...) {
    const MutexLock lock(mutex_);
    error_ = std::current_exception();
    // An append may be waiting for a block. One that another is still copying into has to stay.
    for (Part& part : parts_) {
      if (part.copied == part.claimed) part.block = nullptr;
    }
  }
}

}  // namespace tidemill::snapshot

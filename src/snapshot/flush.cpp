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
    queue_.clear();
    closed_ = true;
  }
  changed_.notify_all();
  writer_.join();
}

uint64_t Flush::append(ConstBytes bytes, bool may_stage) {
  const MutexLock lock(append_mutex_);
  const uint64_t offset = size_;
  size_ += bytes.size();
  while (!bytes.empty()) {
    if (!current_.block) current_ = {pool_.acquire(StagingPool::kOutput, !may_stage), 0};
    const size_t taken = std::min(bytes.size(), pool_.block_bytes() - current_.size);
    std::memcpy(current_.block.get() + current_.size, bytes.data(), taken);
    current_.size += taken;
    bytes = bytes.subspan(taken);
    if (current_.size == pool_.block_bytes()) hand_over();
  }
  return offset;
}

void Flush::hand_over() {
  Filled filled = std::exchange(current_, {});
  const MutexLock lock(mutex_);
  if (error_) std::rethrow_exception(error_);
  if (filled.block) queue_.push_back(std::move(filled));
  changed_.notify_all();
}

uint64_t Flush::size() const {
  const MutexLock lock(append_mutex_);
  return size_;
}

void Flush::finish() {
  const MutexLock appending(append_mutex_);
  hand_over();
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

void Flush::write_blocks() {
  try {
    for (;;) {
      std::vector<Filled> batch;
      {
        const MutexLock lock(mutex_);
        while (!closed_ && queue_.empty()) changed_.wait(mutex_);
        if (queue_.empty()) return;
        const auto end = queue_.begin() + std::min(queue_.size(), kMostBlocksPerWrite);
        batch.assign(std::make_move_iterator(queue_.begin()), std::make_move_iterator(end));
        queue_.erase(queue_.begin(), end);
      }
      std::vector<ConstBytes> parts;
      parts.reserve(batch.size());
      for (const Filled& filled : batch) parts.emplace_back(filled.block.get(), filled.size);
      file_.append(parts);
    }
  } catch (...) {
    const MutexLock lock(mutex_);
    error_ = std::current_exception();
    queue_.clear();
  }
}

}  // namespace tidemill::snapshot

#include "offload/array.h"

#include <algorithm>
#include <utility>

#include "base/parallel.h"

namespace tidemill::offload {
namespace {

constexpr size_t kMovingThreads = 8;

}  // namespace

Buffer unshared_buffer(size_t bytes) {
  Buffer buffer(bytes);
  buffer.keep_from_children();
  return buffer;
}

Array::Array(size_t bytes, Ranges used, Volume* volume, bool on_disk)
    : size_(bytes), used_(std::move(used)), volume_(volume), on_disk_(on_disk && bytes > 0) {
  if (!on_disk_) memory_ = unshared_buffer(round_up(bytes, store::kDirectAlignment));
  if (volume_ == nullptr) return;
  for (size_t segment = 0; segment < ceil_div(bytes, kSegmentBytes); ++segment) {
    homes_.push_back(volume_->add_home(on_disk_ ? segment_bytes(segment) : 0));
    if (on_disk_) stored_.push_back(std::make_shared<Version>(*volume_, segment_bytes(segment)));
  }
  if (!on_disk_) lent_.resize(homes_.size());
}

size_t Array::segment_bytes(size_t segment) const {
  return std::min(kSegmentBytes, round_up(size_, store::kDirectAlignment) - segment * kSegmentBytes);
}

Ranges Array::used_in(size_t segment) const {
  return used_.slice(segment * kSegmentBytes, (segment + 1) * kSegmentBytes);
}

std::shared_ptr<const Version> Array::version(size_t segment) {
  const MutexLock lock(mutex_);
  if (on_disk_) return stored_[segment];
  std::shared_ptr<Version> version = lent_[segment].lock();
  if (!version) {
    const ConstBytes memory = memory_.bytes().subspan(segment * kSegmentBytes, segment_bytes(segment));
    lent_[segment] = version = std::make_shared<Version>(*volume_, memory, volume_->share(homes_[segment]));
  }
  return version;
}

void Array::replace(size_t segment, std::shared_ptr<const Version> version) {
  const MutexLock lock(mutex_);
  std::swap(stored_[segment], version);
}

void Array::store(size_t segment, ConstBytes frame, uint64_t checksum, Ranges lost) {
  // The old version goes first, so that its place is free unless a checkpoint holds it too.
  Ranges all;
  all.add(0, frame.size());
  replace(segment, std::make_shared<Version>(*volume_, frame.size(), nullptr, 0, std::move(all)));
  Lease place = volume_->claim(homes_[segment]);
  volume_->write(*place, frame);
  replace(segment,
          std::make_shared<Version>(*volume_, frame.size(), std::move(place), checksum, std::move(lost)));
}

void Array::make_writable(size_t bytes) {
  if (on_disk_ || volume_ == nullptr || !volume_->has_unsaved()) return;
  parallel_for(std::min(segments(), ceil_div(bytes, kSegmentBytes)), kMovingThreads,
               [this](size_t segment, size_t) { make_segment_writable(segment); });
}

// A version that is in memory has a lease on the home, so being given the home means that there is none.
void Array::make_segment_writable(size_t segment) {
  for (Lease place; (place = volume_->claim(homes_[segment]))->spare; place = nullptr) {
    MutexLock lock(mutex_);
    const std::shared_ptr<Version> held = lent_[segment].lock();
    lock.unlock();
    if (!held) continue;
    held->move_to(std::move(place));
    lock.lock();
    lent_[segment].reset();
    return;
  }
}

}  // namespace tidemill::offload

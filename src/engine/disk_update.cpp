#include "engine/disk_update.h"

#include <algorithm>
#include <vector>

namespace tidemill::engine {
namespace {

using offload::kSegmentBytes;

// Each has one request in flight, and this many keep several NVMe drives busy.
constexpr size_t kMostWorkers = 16;

size_t stripe_count(const Block& block) {
  return ceil_div(block.gradient_bytes(), kSegmentBytes);
}

// One segment on its way through memory.
struct Passage {
  offload::Array* array;
  size_t segment;
  Bytes frame;
  std::shared_ptr<const offload::Version> old;
  uint64_t checksum = 0;
};

}  // namespace

// The right to compute, for a scope.
class DiskUpdate::Core {
 public:
  explicit Core(DiskUpdate& owner) : owner_(owner) {
    const MutexLock lock(owner_.mutex_);
    while (owner_.idle_cores_ == 0) owner_.core_freed_.wait(owner_.mutex_);
    --owner_.idle_cores_;
  }
  Core(const Core&) = delete;
  Core& operator=(const Core&) = delete;
  ~Core() {
    const MutexLock lock(owner_.mutex_);
    ++owner_.idle_cores_;
    owner_.core_freed_.notify_one();
  }

 private:
  DiskUpdate& owner_;
};

void DiskUpdate::make_room_for(const Block& block, bool gradient_on_disk) {
  if (!block.exp_avg.on_disk()) return;
  const size_t frames = 2 * sizeof(float) / block.layout.element_bytes + size_t{block.weights.on_disk()} +
                        size_t{block.lower.on_disk()} + size_t{gradient_on_disk};
  worker_bytes_ = std::max(worker_bytes_, frames * kSegmentBytes);
  workers_ = std::clamp(ceil_div(stripe_count(block), 2), workers_, kMostWorkers);
}

void DiskUpdate::run(Block& block, const AdamWStep& step, offload::Array& gradient) {
  if (frames_.size() < workers_ * worker_bytes_) {
    frames_ = offload::unshared_buffer(workers_ * worker_bytes_);
    frames_.populate();
  }
  parallel_for(stripe_count(block), workers_, [&](size_t stripe, size_t worker) {
    update_stripe(block, step, gradient, stripe, frames_.data() + worker * worker_bytes_);
  });
}

void DiskUpdate::update_stripe(Block& block, const AdamWStep& step, offload::Array& gradient, size_t stripe,
                               std::byte* frames) {
  const size_t width = block.layout.element_bytes;
  const size_t first = stripe * kSegmentBytes / width;
  const size_t count = std::min(kSegmentBytes / width, block.layout.trainable - first);
  std::vector<Passage> passages;
  // Returns where the stripe's part of an array is, once it has been read.
  const auto fetch = [&](offload::Array& array, size_t bytes_each) -> std::byte* {
    if (array.size() == 0) return nullptr;
    if (!array.on_disk()) return array.memory().data() + first * bytes_each;
    std::byte* start = frames;
    const size_t end = ceil_div((first + count) * bytes_each, kSegmentBytes);
    for (size_t segment = first * bytes_each / kSegmentBytes; segment < end; ++segment) {
      passages.push_back({&array, segment, {frames, array.segment_bytes(segment)}, array.version(segment)});
      passages.back().old->read(passages.back().frame);
      frames += kSegmentBytes;
    }
    return start;
  };
  const AdamWSlice slice{fetch(block.weights, width),
                         reinterpret_cast<uint16_t*>(fetch(block.lower, width)),
                         fetch(gradient, width),
                         reinterpret_cast<float*>(fetch(block.exp_avg, sizeof(float))),
                         reinterpret_cast<float*>(fetch(block.exp_avg_sq, sizeof(float))),
                         count};
  {
    const Core core(*this);
    for (Passage& passage : passages) std::exchange(passage.old, nullptr)->check(passage.frame);
    block.update_slice(step, first, slice);
    std::erase_if(passages, [&](const Passage& passage) { return passage.array == &gradient; });
    for (Passage& passage : passages) passage.checksum = offload::checksum_of(passage.frame);
  }
  for (const Passage& passage : passages)
    passage.array->store(passage.segment, passage.frame, passage.checksum);
}

}  // namespace tidemill::engine

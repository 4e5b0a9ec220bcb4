#include "offload/disk.h"

#include <algorithm>

#include "base/fail.h"

namespace tidemill::offload {
namespace {

// A row of a checkpoint's tiles takes 1 KiB for each column of its tensor, and two rows may be open at once.
constexpr size_t kMostFrames = 96;
constexpr size_t kFewestFrames = 4;

// Where a tensor lies in its array, in bytes.
struct Extent {
  uint64_t offset;
  uint64_t size;
  size_t element_bytes;

  // Calls visit(segment, offset in it, offset in the run, bytes) for each segment that a run of elements
  // meets.
  template <typename Visit>
  void for_each_part(uint64_t start, uint64_t count, const Visit& visit) const {
    const uint64_t first = offset + start * element_bytes;
    for (uint64_t done = 0; done < count * element_bytes;) {
      const size_t within = (first + done) % kSegmentBytes;
      const size_t bytes = std::min(kSegmentBytes - within, count * element_bytes - done);
      visit((first + done) / kSegmentBytes, within, done, bytes);
      done += bytes;
    }
  }
};

// The present versions of a run of bytes. They are held until this is destroyed.
class Held {
 public:
  Held(Array& array, uint64_t begin, uint64_t end) : first_(begin / kSegmentBytes) {
    for (size_t segment = first_; begin < end && segment * kSegmentBytes < end; ++segment)
      versions_.push_back(array.version(segment));
  }

  void read(ReadCache& cache, const Extent& extent, uint64_t start, uint64_t count, std::byte* out) const {
    extent.for_each_part(start, count, [&](size_t segment, size_t within, uint64_t done, size_t bytes) {
      cache.read(Versions(versions_).subspan(segment - first_), within, {out + done, bytes});
    });
  }

 private:
  size_t first_;
  std::vector<std::shared_ptr<const Version>> versions_;
};

class Snapshot final : public snapshot::Backing {
 public:
  Snapshot(Disk& disk, Array& array, const Extent& extent)
      : unsaved_(disk.volume.note_unsaved(extent.size)),
        cache_(disk.reads()),
        extent_(extent),
        held_(array, extent.offset, extent.offset + extent.size) {}

  void read(uint64_t start, uint64_t count, std::byte* out) const override {
    held_.read(cache_, extent_, start, count, out);
  }
  void write(uint64_t /*start*/, uint64_t /*count*/, const std::byte* /*in*/) override {
    fail("a snapshot cannot be written to");
  }

 private:
  const std::shared_ptr<void> unsaved_;  // First, so that it ends after the versions are let go.
  ReadCache& cache_;
  const Extent extent_;
  const Held held_;
};

class Live final : public snapshot::Backing {
 public:
  Live(Disk& disk, Array& array, const Extent& extent) : disk_(disk), array_(array), extent_(extent) {}

  void read(uint64_t start, uint64_t count, std::byte* out) const override {
    const uint64_t begin = extent_.offset + start * extent_.element_bytes;
    const uint64_t bytes = count * extent_.element_bytes;
    if (!array_.on_disk()) {
      std::copy_n(array_.memory().data() + begin, bytes, out);
      return;
    }
    const uint64_t ahead =
        std::min(begin + bytes + ReadCache::kMostAhead * kSegmentBytes, extent_.offset + extent_.size);
    Held(array_, begin, ahead).read(disk_.reads(), extent_, start, count, out);
  }

  void write(uint64_t start, uint64_t count, const std::byte* in) override {
    extent_.for_each_part(start, count, [&](size_t segment, size_t within, uint64_t done, size_t bytes) {
      if (array_.on_disk()) return disk_.writes().write(array_, segment, within, {in + done, bytes});
      std::copy_n(in + done, bytes, array_.memory().data() + segment * kSegmentBytes + within);
    });
  }

  void flush() override { disk_.writes().flush(); }
  bool has_snapshots() const override { return true; }
  std::shared_ptr<Backing> snapshot() const override {
    return std::make_shared<Snapshot>(disk_, array_, extent_);
  }

 private:
  Disk& disk_;
  Array& array_;
  const Extent extent_;
};

}  // namespace

void Disk::open(uint64_t largest_block_bytes) {
  volume.reserve();
  const size_t frames = std::min(kMostFrames, kFewestFrames + ceil_div(largest_block_bytes, kSegmentBytes));
  reads_.emplace(frames);
  writes_.emplace(frames);
}

std::shared_ptr<snapshot::Backing> Disk::backing(Array& array, uint64_t offset, uint64_t bytes,
                                                 size_t element_bytes) {
  return std::make_shared<Live>(*this, array, Extent{offset, bytes, element_bytes});
}

}  // namespace tidemill::offload

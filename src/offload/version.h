// One value of one segment. It never changes: an update makes a new Version, and whoever still holds the old
// one keeps its place from being used again. Its checksum stays in memory, so data that is damaged, stale or
// from another place fails the check alike. Thread-safe. The volume must outlive it.
#pragma once

#include <cstdint>
#include <utility>

#include "offload/ranges.h"
#include "offload/volume.h"

namespace tidemill::offload {

uint64_t checksum_of(ConstBytes segment);

// A frame is memory for one segment: aligned for direct I/O, and of the version's size.
class Version {
 public:
  // Without a lease, it is all zeros and takes no reading. `lost` marks bytes whose values could not be kept.
  Version(Volume& volume, size_t size, Lease lease = nullptr, uint64_t checksum = 0, Ranges lost = {});
  // One that is still in the memory of its array, which must call move_to before it changes that memory.
  Version(Volume& volume, ConstBytes memory, Lease home);

  // No two versions in a process have the same one.
  uint64_t id() const { return id_; }
  size_t size() const { return size_; }
  const Ranges& lost() const { return lost_; }

  // Copies some of it if that takes no reading, and returns whether it did.
  bool copy_if_at_hand(size_t offset, Bytes to) const;
  void move_to(Lease spare);

  // For one that is not in memory. A frame that was read must not be used before it has passed a check.
  void read(Bytes frame) const;
  void check(ConstBytes frame) const;
  // Passes even if some bytes are lost.
  void check_what_is_left(ConstBytes frame) const;
  void load(Bytes frame) const;

 private:
  static uint64_t next_id();
  std::pair<Lease, uint64_t> place_and_checksum() const;

  Volume& volume_;
  const uint64_t id_ = next_id();
  const size_t size_;
  const Ranges lost_;

  mutable Mutex mutex_;
  const std::byte* memory_ GUARDED_BY(mutex_) = nullptr;
  Lease lease_ GUARDED_BY(mutex_);
  uint64_t checksum_ GUARDED_BY(mutex_) = 0;
};

}  // namespace tidemill::offload

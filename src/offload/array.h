// One flat array of the state, in memory or on disk, which starts as zeros. On a volume it is cut into
// segments, and a checkpoint can hold their present versions while training goes on to change them.
// Thread-safe, but one segment has one writer at a time. The volume must outlive it.
#pragma once

#include <memory>
#include <vector>

#include "offload/version.h"

namespace tidemill::offload {

// Memory that stays out of forked children, so a DataLoader's workers do not make training copy it.
Buffer unshared_buffer(size_t bytes);

class Array {
 public:
  // `used` marks the bytes that are not padding. Without a volume, the array is only its memory.
  Array(size_t bytes, Ranges used, Volume* volume, bool on_disk);

  size_t size() const { return size_; }
  bool on_disk() const { return on_disk_; }
  // Empty if it is on disk.
  Bytes memory() const { return on_disk_ ? Bytes() : memory_.bytes().first(size_); }

  size_t segments() const { return homes_.size(); }
  // The last one is padded for direct I/O.
  size_t segment_bytes(size_t segment) const;
  Ranges used_in(size_t segment) const;
  std::shared_ptr<const Version> version(size_t segment);

  // On disk: writes the segment's next version. If that fails, the segment is lost.
  void store(size_t segment, ConstBytes frame, uint64_t checksum, Ranges lost = {});
  // In memory: lets the first `bytes` be changed. Versions that somebody holds move to disk, or are waited
  // for.
  void make_writable(size_t bytes);

 private:
  void make_segment_writable(size_t segment);
  void replace(size_t segment, std::shared_ptr<const Version> version);

  const size_t size_;
  const Ranges used_;
  Volume* const volume_;
  const bool on_disk_;
  Buffer memory_;
  std::vector<Volume::Home> homes_;

  Mutex mutex_;
  std::vector<std::shared_ptr<const Version>> stored_ GUARDED_BY(mutex_);
  std::vector<std::weak_ptr<Version>> lent_ GUARDED_BY(mutex_);
};

}  // namespace tidemill::offload

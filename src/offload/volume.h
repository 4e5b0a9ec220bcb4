// Space for the state, striped over one file in each folder. Thread-safe.
//
// Every segment of the state has a home, which is reserved before training starts. While a checkpoint still
// needs what is there, the segment's next value goes to a spare place instead, and the one after that goes
// home again. Spare places are added at the ends of the files as room allows, and given back when none is in
// use.
#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/mutex.h"
#include "base/stopwatch.h"
#include "offload/state_file.h"

namespace tidemill::offload {

// The unit of reading, writing, checksums and striping.
inline constexpr size_t kSegmentBytes = size_t{1} << 20;

struct Place {
  size_t file = 0;
  uint64_t offset = 0;
  bool spare = false;
};

// Nobody else is given the place while a copy of this lives. The volume must outlive it.
using Lease = std::shared_ptr<const Place>;

struct Traffic {
  uint64_t read = 0;
  uint64_t written = 0;
};

class Volume {
 public:
  using Home = size_t;

  explicit Volume(const std::vector<std::string>& folders, uint64_t most_spare_bytes = UINT64_MAX);

  // A home of no bytes stands for a segment that lives in memory.
  Home add_home(size_t bytes);
  // After the last add_home, and before anything else. Throws if there is too little space.
  void reserve();

  // For writing: the home if nobody has a lease on it, or else a spare place. Waits while there is neither.
  Lease claim(Home home);
  // For keeping claims away from a home.
  Lease share(Home home);

  void read(const Place& place, Bytes to);
  void write(const Place& place, ConstBytes from);
  const StateFile& file(const Place& place) const { return *files_[place.file]; }

  // Marks that many bytes as yet to be saved, until the result is dropped. Checkpoints may be going to the
  // same file system, so spare places leave room for those bytes, and for a whole save after this one.
  std::shared_ptr<void> note_unsaved(uint64_t bytes);
  bool has_unsaved() const;
  void wait_until_saved() const;

  Traffic traffic() const { return {read_, written_}; }
  // The time so far during which some claim was waiting.
  double stalled_seconds() const;

 private:
  struct HomeState {
    Place place;
    size_t leases = 0;
  };
  struct Size {
    uint64_t homes = 0;
    uint64_t spares = 0;
  };

  Lease lease_home(Home home) REQUIRES(mutex_);
  Lease lease_spare() REQUIRES(mutex_);
  bool has_room(size_t file, uint64_t growth) const REQUIRES(mutex_);
  bool may_keep_spares() const REQUIRES(mutex_);
  bool add_spares() REQUIRES(mutex_);
  void give_back(const Place& spare);

  std::vector<std::unique_ptr<StateFile>> files_;
  const uint64_t most_spare_bytes_;
  std::atomic<uint64_t> read_ = 0;
  std::atomic<uint64_t> written_ = 0;

  mutable Mutex mutex_;
  mutable Condition released_;
  std::vector<HomeState> homes_ GUARDED_BY(mutex_);
  std::vector<Size> sizes_ GUARDED_BY(mutex_);
  std::vector<Place> free_spares_ GUARDED_BY(mutex_);
  size_t used_spares_ GUARDED_BY(mutex_) = 0;
  uint64_t unsaved_bytes_ GUARDED_BY(mutex_) = 0;
  uint64_t most_unsaved_bytes_ GUARDED_BY(mutex_) = 0;
  size_t waiting_ GUARDED_BY(mutex_) = 0;
  Stopwatch stall_ GUARDED_BY(mutex_);
  double stalled_seconds_ GUARDED_BY(mutex_) = 0;
};

}  // namespace tidemill::offload

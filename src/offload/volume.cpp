#include "offload/volume.h"

#include <algorithm>
#include <filesystem>
#include <system_error>

#include "base/fail.h"

namespace tidemill::offload {
namespace {

// Growing a file holds up its other requests, so it is done in large steps.
constexpr uint64_t kGrowthBytes = 64 * kSegmentBytes;
// For the rest of the run's state, logs and other programs.
constexpr uint64_t kLeftFreeBytes = uint64_t{1} << 30;

std::string size_text(uint64_t bytes) {
  return bytes < (1 << 30) ? formatted("{:.1f} MiB", bytes / 0x1p20)
                           : formatted("{:.1f} GiB", bytes / 0x1p30);
}

}  // namespace

Volume::Volume(const std::vector<std::string>& folders, uint64_t most_spare_bytes)
    : most_spare_bytes_(most_spare_bytes) {
  for (const std::string& folder : folders) {
    if (folder.empty()) fail("cannot offload to a folder with an empty name");
    const bool named_before = std::ranges::any_of(files_, [&](const auto& file) {
      std::error_code missing;
      return std::filesystem::equivalent(file->folder(), folder, missing);
    });
    if (!named_before) files_.push_back(std::make_unique<StateFile>(folder));
  }
  if (files_.empty()) fail("cannot keep state on disk without a folder for it");
  sizes_.resize(files_.size());
}

Volume::Home Volume::add_home(size_t bytes) {
  const MutexLock lock(mutex_);
  const auto shortest = std::ranges::min_element(sizes_, {}, &Size::homes);
  homes_.push_back({{size_t(shortest - sizes_.begin()), shortest->homes}});
  shortest->homes += bytes;
  return homes_.size() - 1;
}

void Volume::reserve() {
  const MutexLock lock(mutex_);
  for (size_t index = 0; index < files_.size(); ++index) {
    StateFile& file = *files_[index];
    const uint64_t needed = sizes_[index].homes;
    const uint64_t free = file.free_bytes();
    const int code = needed > free ? ENOSPC : file.grow(0, needed);
    if (code == 0) continue;
    fail(
        "cannot offload to {}: the state needs {} of disk space there, {}; free some space, add a folder on "
        "another drive, or allow more host memory",
        file.folder(), size_text(needed),
        needed > free ? formatted("and only {} is free", size_text(free))
                      : formatted("which was refused ({})", std::generic_category().message(code)));
  }
}

Lease Volume::lease_home(Home home) {
  const auto* place = new Place(homes_[home].place);
  ++homes_[home].leases;
  return {place, [this, home](const Place* ended) {
            delete ended;
            const MutexLock lock(mutex_);
            if (--homes_[home].leases == 0) released_.notify_all();
          }};
}

Lease Volume::lease_spare() {
  const auto* place = new Place(free_spares_.back());
  free_spares_.pop_back();
  ++used_spares_;
  return {place, [this](const Place* ended) { give_back(*std::unique_ptr<const Place>(ended)); }};
}

void Volume::give_back(const Place& spare) {
  const MutexLock lock(mutex_);
  free_spares_.push_back(spare);
  released_.notify_all();
  if (--used_spares_ > 0) return;
  free_spares_.clear();
  for (size_t index = 0; index < files_.size(); ++index) {
    if (std::exchange(sizes_[index].spares, 0) > 0) files_[index]->shrink(sizes_[index].homes);
  }
}

bool Volume::has_room(size_t file, uint64_t growth) const {
  return files_[file]->free_bytes() >= unsaved_bytes_ + most_unsaved_bytes_ + kLeftFreeBytes + growth;
}

// Saves that overlap would keep some spare place in use for ever, while checkpoints fill the drive. Once none
// is given out, every segment goes home and the files shrink.
bool Volume::may_keep_spares() const {
  for (size_t index = 0; index < files_.size(); ++index) {
    if (sizes_[index].spares > 0 && !has_room(index, 0)) return false;
  }
  return true;
}

// Grows every file that has room, and interleaves the new places, so that they too are striped.
bool Volume::add_spares() {
  const uint64_t allowed = (most_spare_bytes_ / kSegmentBytes - used_spares_) / files_.size() * kSegmentBytes;
  const uint64_t growth = std::min(kGrowthBytes, allowed);
  std::vector<Place> starts;
  for (size_t index = 0; index < files_.size() && growth > 0; ++index) {
    const uint64_t end = sizes_[index].homes + sizes_[index].spares;
    if (!has_room(index, growth)) continue;
    if (files_[index]->grow(end, end + growth) != 0) continue;
    sizes_[index].spares += growth;
    starts.push_back({index, end, true});
  }
  for (uint64_t left = growth; left > 0; left -= kSegmentBytes) {
    for (const Place& start : starts)
      free_spares_.push_back({start.file, start.offset + left - kSegmentBytes, true});
  }
  return !starts.empty();
}

Lease Volume::claim(Home home) {
  const MutexLock lock(mutex_);
  while (homes_[home].leases > 0) {
    if (may_keep_spares() && (!free_spares_.empty() || add_spares())) return lease_spare();
    if (waiting_++ == 0) stall_ = {};
    released_.wait(mutex_);
    if (--waiting_ == 0) stalled_seconds_ += stall_.seconds();
  }
  return lease_home(home);
}

Lease Volume::share(Home home) {
  const MutexLock lock(mutex_);
  return lease_home(home);
}

void Volume::read(const Place& place, Bytes to) {
  files_[place.file]->read(place.offset, to);
  read_ += to.size();
}

void Volume::write(const Place& place, ConstBytes from) {
  files_[place.file]->write(place.offset, from);
  written_ += from.size();
}

std::shared_ptr<void> Volume::note_unsaved(uint64_t bytes) {
  const MutexLock lock(mutex_);
  if (unsaved_bytes_ == 0) most_unsaved_bytes_ = 0;
  unsaved_bytes_ += bytes;
  most_unsaved_bytes_ = std::max(most_unsaved_bytes_, unsaved_bytes_);
  return {nullptr, [this, bytes](void*) {
            const MutexLock lock(mutex_);
            unsaved_bytes_ -= bytes;
            released_.notify_all();
          }};
}

bool Volume::has_unsaved() const {
  const MutexLock lock(mutex_);
  return unsaved_bytes_ > 0;
}

void Volume::wait_until_saved() const {
  const MutexLock lock(mutex_);
  while (unsaved_bytes_ > 0) released_.wait(mutex_);
}

double Volume::stalled_seconds() const {
  const MutexLock lock(mutex_);
  return stalled_seconds_;
}

}  // namespace tidemill::offload

#include "offload/read_cache.h"

#include <algorithm>
#include <chrono>

#include "base/first_error.h"
#include "offload/array.h"

namespace tidemill::offload {
namespace {

bool has_ended(const Done& done) {
  return done.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
}

}  // namespace

ReadCache::ReadCache(size_t frames)
    : memory_(unshared_buffer(frames * kSegmentBytes)), ahead_(std::min(kMostAhead, frames / 4)) {
  memory_.populate();
  for (size_t frame = 0; frame < frames; ++frame) free_.push_back(memory_.data() + frame * kSegmentBytes);
}

void ReadCache::forget(Entries::iterator entry) {
  free_.push_back(entry->frame);
  by_id_.erase(entry->id);
  entries_.erase(entry);
}

std::byte* ReadCache::take_frame() {
  if (free_.empty()) {
    const auto idle = std::ranges::find_if(
        entries_, [](const Entry& entry) { return entry.readers == 0 && has_ended(entry.loaded); });
    if (idle == entries_.end()) return nullptr;
    forget(idle);
  }
  std::byte* frame = free_.back();
  free_.pop_back();
  return frame;
}

ReadCache::Entries::iterator ReadCache::find_or_load(const std::shared_ptr<const Version>& version) {
  if (const auto found = by_id_.find(version->id()); found != by_id_.end()) return found->second;
  std::byte* frame = take_frame();
  if (frame == nullptr) return entries_.end();
  Done loaded = threads_.run([version, frame] { version->load({frame, version->size()}); });
  return by_id_[version->id()] = entries_.insert(entries_.end(), {version->id(), frame, std::move(loaded)});
}

void ReadCache::read(Versions versions, size_t offset, Bytes to) {
  if (versions[0]->copy_if_at_hand(offset, to)) return;
  MutexLock lock(mutex_);
  auto entry = find_or_load(versions[0]);
  for (; entry == entries_.end(); entry = find_or_load(versions[0])) {
    // Nobody announces the end of a read ahead, so this looks again soon.
    freed_.wait_until(mutex_, std::chrono::steady_clock::now() + std::chrono::milliseconds(1));
  }
  ++entry->readers;
  entries_.splice(entries_.end(), entries_, entry);
  if (!std::exchange(entry->was_read, true)) {
    for (const auto& next : versions.subspan(1, std::min(ahead_, versions.size() - 1))) {
      if (!next->copy_if_at_hand(0, {})) find_or_load(next);
    }
  }
  const Done loaded = entry->loaded;
  const std::byte* frame = entry->frame;
  lock.unlock();

  FirstError error;
  error.attempt([&] {
    loaded.get();
    std::copy_n(frame + offset, to.size(), to.data());
  });

  lock.lock();
  if (--entry->readers == 0) {
    // The next read tries the disk again.
    if (error) forget(entry);
    freed_.notify_one();
  }
  error.rethrow();
}

}  // namespace tidemill::offload

#include "offload/write_buffer.h"

#include <algorithm>

#include "base/first_error.h"

namespace tidemill::offload {
namespace {

void fill_with_zeros(Bytes frame, const Ranges& ranges) {
  for (const auto& [begin, end] : ranges) std::fill(frame.begin() + begin, frame.begin() + end, std::byte{0});
}

// Fills the missing bytes from the old version, and returns those that it could not. Damage is not an error
// here, since the rest of a restore may yet replace them. If it does not, reading them is the error.
Ranges fill_from(const Version& old, Bytes frame, const Ranges& missing) {
  if (missing.empty()) return {};
  if (old.copy_if_at_hand(0, {})) {
    fill_with_zeros(frame, missing);
    return {};
  }
  const Buffer scratch = unshared_buffer(old.size());
  try {
    old.read(scratch.bytes());
    old.check_what_is_left(scratch.bytes());
  } catch (const Error&) {
    return missing;
  }
  for (const auto& [begin, end] : missing)
    std::copy(scratch.data() + begin, scratch.data() + end, &frame[begin]);
  return missing.without(missing.without(old.lost()));
}

}  // namespace

WriteBuffer::Entries::iterator WriteBuffer::find_idle() {
  return std::ranges::find_if(entries_,
                              [](const Entry& entry) { return entry.writers == 0 && !entry.storing; });
}

WriteBuffer::Entries::iterator WriteBuffer::open(Array& array, size_t segment) {
  while (true) {
    if (memory_.size() == 0) {
      memory_ = unshared_buffer(frames_ * kSegmentBytes);
      for (size_t frame = frames_; frame-- > 0;) free_.push_back(memory_.data() + frame * kSegmentBytes);
    }
    const auto found = std::ranges::find_if(
        entries_, [&](const Entry& entry) { return entry.array == &array && entry.segment == segment; });
    if (found != entries_.end() && !found->storing) return found;
    if (found == entries_.end() && !free_.empty()) break;
    const auto idle = found == entries_.end() ? find_idle() : entries_.end();
    idle != entries_.end() ? store(idle) : changed_.wait(mutex_);
  }
  const Bytes frame(free_.back(), array.segment_bytes(segment));
  free_.pop_back();
  const auto entry = entries_.insert(entries_.end(), {&array, segment, frame, array.used_in(segment)});
  Ranges all;
  all.add(0, frame.size());
  fill_with_zeros(frame, all.without(entry->missing));
  return entry;
}

void WriteBuffer::write(Array& array, size_t segment, size_t offset, ConstBytes from) {
  MutexLock lock(mutex_);
  const auto entry = open(array, segment);
  ++entry->writers;
  lock.unlock();
  std::ranges::copy(from, entry->frame.begin() + offset);
  lock.lock();
  entry->missing.remove(offset, offset + from.size());
  if (--entry->writers > 0) return;
  entry->missing.empty() ? store(entry) : changed_.notify_all();
}

void WriteBuffer::store(Entries::iterator entry) {
  entry->storing = true;
  mutex_.unlock();
  FirstError error;
  error.attempt([&] {
    Ranges lost = fill_from(*entry->array->version(entry->segment), entry->frame, entry->missing);
    entry->array->store(entry->segment, entry->frame, checksum_of(entry->frame), std::move(lost));
  });
  mutex_.lock();
  free_.push_back(entry->frame.data());
  entries_.erase(entry);
  changed_.notify_all();
  error.rethrow();
}

void WriteBuffer::flush() {
  const MutexLock lock(mutex_);
  std::exception_ptr error;
  while (!entries_.empty()) {
    try {
      const auto idle = find_idle();
      idle != entries_.end() ? store(idle) : changed_.wait(mutex_);
    } catch (...) {
      if (!error) error = std::current_exception();
    }
  }
  free_.clear();
  memory_ = {};
  if (error) std::rethrow_exception(error);
}

}  // namespace tidemill::offload

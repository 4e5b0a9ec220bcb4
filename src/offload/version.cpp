#include "offload/version.h"

#include <algorithm>
#include <atomic>
#include <utility>

#include "base/fail.h"
#include "codec/chunk.h"

namespace tidemill::offload {

uint64_t checksum_of(ConstBytes segment) {
  return codec::content_checksum({DType::kUInt8, 1, uint32_t(segment.size())}, segment.data(),
                                 segment.size());
}

Version::Version(Volume& volume, size_t size, Lease lease, uint64_t checksum, Ranges lost)
    : volume_(volume), size_(size), lost_(std::move(lost)), lease_(std::move(lease)), checksum_(checksum) {}

Version::Version(Volume& volume, ConstBytes memory, Lease home)
    : volume_(volume), size_(memory.size()), memory_(memory.data()), lease_(std::move(home)) {}

uint64_t Version::next_id() {
  static std::atomic<uint64_t> count = 0;
  return ++count;
}

bool Version::copy_if_at_hand(size_t offset, Bytes to) const {
  const MutexLock lock(mutex_);
  if (memory_ != nullptr) {
    std::copy_n(memory_ + offset, to.size(), to.data());
  } else if (!lease_ && lost_.empty()) {
    std::ranges::fill(to, std::byte{0});
  } else {
    return false;
  }
  return true;
}

void Version::move_to(Lease spare) {
  MutexLock lock(mutex_);
  const ConstBytes memory(memory_, size_);
  lock.unlock();
  const uint64_t checksum = checksum_of(memory);
  volume_.write(*spare, memory);
  lock.lock();
  memory_ = nullptr;
  checksum_ = checksum;
  std::swap(lease_, spare);
}

std::pair<Lease, uint64_t> Version::place_and_checksum() const {
  const MutexLock lock(mutex_);
  return {lease_, checksum_};
}

void Version::read(Bytes frame) const {
  const Lease place = place_and_checksum().first;
  if (place) return volume_.read(*place, frame);
  std::ranges::fill(frame, std::byte{0});
}

void Version::check_what_is_left(ConstBytes frame) const {
  const auto [place, checksum] = place_and_checksum();
  if (!place || checksum_of(frame) == checksum) return;
  volume_.file(*place).fail_to(
      "read",
      formatted("its file is damaged: the {} bytes at offset {} fail their checksum", size_, place->offset));
}

void Version::check(ConstBytes frame) const {
  check_what_is_left(frame);
  if (lost_.empty()) return;
  const Lease place = place_and_checksum().first;
  volume_.file(place ? *place : Place{})
      .fail_to("read", "part of it was lost to earlier damage or a failed write");
}

void Version::load(Bytes frame) const {
  read(frame);
  check(frame);
}

}  // namespace tidemill::offload

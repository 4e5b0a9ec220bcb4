#include "offload/write_behind.h"

#include <utility>

namespace tidemill::offload {

WriteBehind::WriteBehind(size_t layer_bytes, std::function<void(const Done&)> wait)
    : ring_(layer_bytes), wait_(std::move(wait)), written_(ring_.pieces()) {}

std::vector<Done> WriteBehind::write(Array& array, const Fetch& fetch, const Inspect& inspect) {
  std::vector<Done> writes;
  for (uint64_t offset = 0; offset < array.size(); offset += ring_.piece_bytes()) {
    const size_t slot = next_slot_++ % ring_.pieces();
    if (written_[slot].valid()) wait_(written_[slot]);
    const Bytes piece = ring_.piece(slot).first(std::min(ring_.piece_bytes(), array.size() - offset));
    written_[slot] = threads_.run([&array, offset, piece, inspect, arrival = fetch(offset, piece)] {
      if (arrival) arrival->synchronize();
      inspect(offset, piece);
      Ring::for_each_segment(array, offset, piece, [&](size_t segment, Bytes frame) {
        array.store(segment, frame, checksum_of(frame));
      });
    });
    writes.push_back(written_[slot]);
  }
  return writes;
}

void WriteBehind::drain() const {
  for (const Done& write : written_) {
    if (write.valid()) write.wait();
  }
}

}  // namespace tidemill::offload

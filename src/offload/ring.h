// The memory through which weights or gradients pass between the disk and the device, in pieces that take
// turns. It holds one layer and a little more, and a larger array flows through it.
#pragma once

#include <algorithm>

#include "offload/array.h"

namespace tidemill::offload {

class Ring {
 public:
  explicit Ring(size_t layer_bytes)
      : piece_bytes_(std::clamp<size_t>(layer_bytes / kSegmentBytes / 16, 1, 4) * kSegmentBytes),
        memory_(unshared_buffer(round_up(layer_bytes, piece_bytes_) + kSparePieces * piece_bytes_)) {
    memory_.populate();
  }

  // Whole segments.
  size_t piece_bytes() const { return piece_bytes_; }
  size_t pieces() const { return memory_.size() / piece_bytes_; }
  Bytes piece(size_t index) const { return memory_.bytes().subspan(index * piece_bytes_, piece_bytes_); }
  // For pinning.
  Bytes memory() const { return memory_.bytes(); }

  // Calls visit(segment, its frame) for the bytes of an array that a piece holds, from that offset on.
  template <typename Visit>
  static void for_each_segment(const Array& array, uint64_t offset, Bytes held, const Visit& visit) {
    for (size_t done = 0; done < held.size(); done += kSegmentBytes) {
      const size_t segment = (offset + done) / kSegmentBytes;
      visit(segment, Bytes(held.data() + done, array.segment_bytes(segment)));
    }
  }

 private:
  static constexpr size_t kSparePieces = 4;

  const size_t piece_bytes_;
  const Buffer memory_;
};

}  // namespace tidemill::offload

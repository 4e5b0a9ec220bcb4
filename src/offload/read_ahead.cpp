#include "offload/read_ahead.h"

#include <utility>

#include "base/fail.h"

namespace tidemill::offload {

ReadAhead::ReadAhead(size_t layer_bytes, std::function<void(const Done&)> wait)
    : ring_(layer_bytes), wait_(std::move(wait)), uploaded_(ring_.pieces()) {}

void ReadAhead::expect(Array& array, size_t bytes, const std::function<void()>& await_update) {
  for (uint64_t offset = 0; offset < bytes; offset += ring_.piece_bytes()) {
    pieces_.push_back({&array, offset, std::min(ring_.piece_bytes(), bytes - offset), await_update});
  }
  start_reads();
}

void ReadAhead::start_reads() {
  for (; started_ < std::min(pieces_.size(), ring_.pieces()); ++started_) {
    Piece& piece = pieces_[started_];
    piece.slot = next_slot_++ % ring_.pieces();
    piece.read = threads_.run([piece, to = ring_.piece(piece.slot), vacated = uploaded_[piece.slot]] {
      piece.await_update();
      if (vacated) vacated->synchronize();
      Ring::for_each_segment(
          *piece.array, piece.offset, to.first(piece.bytes),
          [&](size_t segment, Bytes frame) { piece.array->version(segment)->load(frame); });
    });
  }
}

void ReadAhead::upload(const Array& array, Bytes to, device::Stream& stream) {
  for (uint64_t offset = 0; offset < to.size(); offset += ring_.piece_bytes()) {
    const size_t bytes = std::min(ring_.piece_bytes(), to.size() - offset);
    if (pieces_.empty() || pieces_[0].array != &array || pieces_[0].offset != offset ||
        pieces_[0].bytes != bytes) {
      fail("the weights that were read ahead are not the ones to upload; please report this");
    }
    const Piece& piece = pieces_.front();
    wait_(piece.read);
    piece.read.get();
    stream.upload({to.data() + offset, ring_.piece(piece.slot).data(), bytes});
    uploaded_[piece.slot] = stream.record();
    pieces_.pop_front();
    --started_;
    start_reads();
  }
}

void ReadAhead::reset() noexcept {
  for (size_t piece = 0; piece < started_; ++piece) pieces_[piece].read.wait();
  pieces_.clear();
  started_ = 0;
  std::ranges::fill(uploaded_, nullptr);
}

}  // namespace tidemill::offload

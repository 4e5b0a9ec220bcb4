// One warp decodes one stream, and stores its values. The side data has been checked, but not the words.
#pragma once

#include "codec/cuda/planes.cuh"
#include "codec/cuda/sweep.cuh"

namespace tidemill::codec::cuda {

// A slot's decode_entry, turned so that the top byte is the symbol less one: the key's distance from its
// prediction. Zero and the escape are then the two largest, and one comparison finds both.
struct Slot {
  uint32_t entry;

  __device__ static Slot of(const Starts& starts, uint32_t symbol, uint32_t slot) {
    return {rotate_left(decode_entry(starts, symbol, slot), 24) - (1 << 24)};
  }

  __device__ uint32_t distance() const { return entry >> 24; }
  __device__ bool is_zero() const { return entry >= 0xFF000000; }
  __device__ bool is_outside(uint32_t window) const { return entry >= window << 24; }
  __device__ uint32_t step(uint32_t state) const {
    return (entry >> kSlotBits) % kSlots * (state / kSlots) + entry % kSlots;
  }
};

// Half of it is what a run without escapes can take.
inline constexpr uint32_t kRingWords = 2 * kRunValues;

// A stream's words pass through a ring in shared memory, which keeps global loads off the states' path.
class StreamReader {
 public:
  // The stream is `words` long, and at least has its states.
  __device__ StreamReader(std::byte* stream, uint32_t words, uint16_t* ring, const Slot* slots,
                          uint32_t window)
      : stream_(stream), bytes_(2 * words), ring_(ring), slots_(slots), window_(window) {
    state_ = *at<uint16_t>(stream, 4 * lane()) | uint32_t{*at<uint16_t>(stream, 4 * lane() + 2)} << 16;
  }

  // Makes sure of the words that a run can take, but for escapes.
  __device__ void prepare_run() { refill<kRunGroups>(); }

  // This lane's next key, with any bits above it.
  __device__ uint32_t get(uint32_t prediction) {
    const Slot slot = slots_[state_ % kSlots];
    state_ = slot.step(state_);
    const bool starved = state_ < kLowestState;
    const uint32_t word = pull(starved);
    if (starved) state_ = __byte_perm(word, state_, 0x5410);

    uint32_t key = prediction + slot.distance();
    if (__any_sync(kAllLanes, slot.is_outside(window_))) {
      if (slot.is_zero()) key = 0;
      const bool escaped = slot.is_outside(window_) && !slot.is_zero();
      if (__any_sync(kAllLanes, escaped)) {
        // The words that prepare_run loaded may all be needed by the rest of the run.
        refill<1>();
        const uint32_t literal = pull(escaped);
        if (escaped) key = literal;
      }
    }
    return key;
  }

  // Whether the stream ended where, and in the state that, it should.
  __device__ bool is_finished() const { return next_ == bytes_ && state_ == kLowestState; }

 private:
  static constexpr uint32_t kRingBytes = 2 * kRingWords;

  __device__ uint16_t& in_ring(uint32_t offset) const {
    return *reinterpret_cast<uint16_t*>(reinterpret_cast<std::byte*>(ring_) + offset % kRingBytes);
  }

  // Loads kCount words a lane, unless the ring is half full. A stream that runs out repeats its last word,
  // and never counts as finished.
  template <uint32_t kCount>
  __device__ void refill() {
    if (loaded_ - next_ >= kRingBytes / 2) return;
    __syncwarp();
#pragma unroll
    for (uint32_t i = 0; i < kCount; ++i) {
      const uint32_t offset = loaded_ + 2 * (i * kLanes + lane());
      in_ring(offset) = *at<uint16_t>(stream_, lesser(offset, bytes_ - 2));
    }
    loaded_ += 2 * kCount * kLanes;
    __syncwarp();
  }

  // Meaningful only in lanes that ask.
  __device__ uint32_t pull(bool mine) {
    const uint32_t lanes = __ballot_sync(kAllLanes, mine);
    const uint32_t word = in_ring(next_ + 2 * rank_among(lanes));
    next_ += 2 * __popc(lanes);
    return word;
  }

  std::byte* stream_;
  uint32_t bytes_;
  uint16_t* ring_;
  const Slot* slots_;
  uint32_t window_;
  uint32_t state_;
  // In bytes from the start of the stream.
  uint32_t next_ = 2 * kStateWords;
  uint32_t loaded_ = 2 * kStateWords;
};

template <typename T>
__device__ inline void decode_stream(StreamReader& reader, std::byte* chunk, Grid grid, Strided to,
                                     const Model& model) {
  const AnsHeader header = model.header;
  const Divider cols = Divider::by(grid.cols);
  const Planes<T> planes(model, chunk);
  const uint32_t total = model.layout.values;
  const uint32_t end = model.end_group(common_warp());
  const auto get = [&](uint32_t prediction) {
    return static_cast<T>(reader.get(prediction) & header.key_mask()) << (16 * header.limb + header.shift);
  };
  const auto home = [&](Position value) {
    return at<T>(to.row(header.has(kHasRowMap) ? model.live[value.row] : value.row), value.col * sizeof(T));
  };

  uint32_t group = model.first_group(common_warp());
  Position start = cols.split(group * kLanes);
  for (auto ahead = planes.load(group); group < end; group += kRunGroups, start.col += kRunValues) {
    T plain[kRunGroups] = {};
    planes.spread(ahead, plain);
    ahead = planes.load(group + kRunGroups);
    reader.prepare_run();

    if (start.col >= grid.cols) start = cols.split(group * kLanes);
    if (start.col + kRunValues <= grid.cols) {
      T* values = home({start.row, start.col + lane()});
      uint32_t predictions[kRunGroups];
#pragma unroll
      for (uint32_t i = 0; i < kRunGroups; ++i)
        predictions[i] = model.predict(header.base, start, i * kLanes + lane());
#pragma unroll
      for (uint32_t i = 0; i < kRunGroups; ++i) values[i * kLanes] = plain[i] | get(predictions[i]);
      continue;
    }
#pragma unroll
    for (uint32_t i = 0; i < kRunGroups; ++i) {
      if (group + i == end) break;
      const uint32_t index = (group + i) * kLanes + lane();
      const Position value = cols.split(index);
      const T whole = plain[i] | get(model.predict(header.base, value));
      if (index < total) *home(value) = whole;
    }
  }
}

}  // namespace tidemill::codec::cuda

// One warp codes one stream, from its last group to its first, and writes those groups' planes.
#pragma once

#include "codec/cuda/live_rows.cuh"
#include "codec/cuda/planes.cuh"

namespace tidemill::codec::cuda {

// A symbol's step from one state to the next, with the division by its frequency as a multiplication that is
// exact below 2^31. It is packed in 8 bytes, because lanes look up different symbols, and wider entries would
// collide in the banks of shared memory.
class alignas(8) Symbol {
 public:
  __device__ static Symbol of(const Starts& starts, uint32_t symbol) {
    const uint32_t frequency = starts[symbol + 1] - starts[symbol];
    uint32_t shift = 0;
    while (frequency > 2U << shift) ++shift;
    // The reciprocal of 1 does not fit. Its quotients come out one too low, which the bias makes up for.
    const uint32_t bias = starts[symbol] + (frequency == 1 ? kSlots - 1 : 0);
    Symbol result;
    result.reciprocal_ =
        frequency == 1 ? 0xFFFFFFFF : ((uint64_t{1} << (32 + shift)) + frequency - 1) / frequency;
    result.fields_ = bias << kBiasAt | (kSlots - frequency) << kOtherSlotsAt | shift;
    return result;
  }

  // Whether the step would take `state` to 2^31 or beyond.
  __device__ bool overflows(uint32_t state) const {
    return (state >> (31 - kSlotBits)) + other_slots() >= kSlots;
  }

  __device__ uint32_t step(uint32_t state) const {
    // The shift takes its distance from the low five bits.
    const uint32_t quotient = __funnelshift_r(__umulhi(state, reciprocal_), 0, fields_);
    return state + (fields_ >> kBiasAt) + quotient * other_slots();
  }

 private:
  static constexpr uint32_t kOtherSlotsAt = 5;
  static constexpr uint32_t kBiasAt = 19;

  __device__ uint32_t other_slots() const { return (fields_ >> kOtherSlotsAt) % kSlots; }

  uint32_t reciprocal_;
  uint32_t fields_;
};

// A stream, written backwards from the end of its slot.
struct StreamWriter {
  uint16_t* slot;
  // Negative once the stream has outgrown the slot.
  int next;
  uint32_t state = kLowestState;

  // kHasRoom promises room for a word from each lane.
  template <bool kHasRoom>
  __device__ void push(bool mine, uint32_t word) {
    const uint32_t lanes = __ballot_sync(kAllLanes, mine);
    next -= __popc(lanes);
    if (mine && (kHasRoom || next >= 0)) slot[next + rank_among(lanes)] = word;
  }

  template <bool kHasRoom>
  __device__ void put(Symbol symbol) {
    const bool full = symbol.overflows(state);
    push<kHasRoom>(full, state);
    state = symbol.step(full ? state >> 16 : state);
  }

  __device__ void finish() {
    next -= kStateWords;
    if (next < 0) return;
    slot[next + 2 * lane()] = state;
    slot[next + 2 * lane() + 1] = state >> 16;
  }
};

// This lane's values in a run. Those past the tile's end are zeros.
template <typename T>
struct Run {
  Held<T> values[kRunGroups];
  // Of the first lane's first value.
  Position start;

  __device__ static Run read(uint32_t group, Position start, LiveRows rows, Divider cols, uint32_t total) {
    const uint32_t first = group * kLanes;
    Run run{{}, start};
    const bool contiguous =
        start.col + kRunValues <= cols.divisor || (rows.live == nullptr && first + kRunValues <= total);
    if (contiguous) {
      const T* from = at<T>(rows.row(start.row), (start.col + lane()) * sizeof(T));
#pragma unroll
      for (uint32_t i = 0; i < kRunGroups; ++i) run.values[i] = from[i * kLanes];
      return run;
    }
#pragma unroll
    for (uint32_t i = 0; i < kRunGroups; ++i) {
      const uint32_t index = first + i * kLanes + lane();
      const Position value = cols.split(index);
      if (index < total) run.values[i] = *at<T>(rows.row(value.row), value.col * sizeof(T));
    }
    return run;
  }

  __device__ void predict(uint32_t group, Divider cols, uint32_t base, const Model& model,
                          uint32_t (&predictions)[kRunGroups]) const {
    if (start.col + kRunValues <= cols.divisor) {
#pragma unroll
      for (uint32_t i = 0; i < kRunGroups; ++i)
        predictions[i] = model.predict(base, start, i * kLanes + lane());
    } else {
#pragma unroll
      for (uint32_t i = 0; i < kRunGroups; ++i)
        predictions[i] = model.predict(base, cols.split((group + i) * kLanes + lane()));
    }
  }
};

// Writes this warp's planes to the chunk and its stream to its slot, and returns the stream's words.
template <typename T>
__device__ inline uint32_t encode_stream(LiveRows rows, std::byte* chunk, uint16_t* slot, const Model& model,
                                         const Symbol* table) {
  const AnsHeader header = model.header;
  const Divider cols = Divider::by(rows.grid.cols);
  const Planes<T> planes(model, chunk);
  const uint32_t total = model.layout.values;
  const uint32_t first = model.first_group(common_warp());
  const uint32_t end = model.end_group(common_warp());
  StreamWriter writer{slot, static_cast<int>(slot_words(rows.grid))};

  uint32_t group = (end - 1) / kRunGroups * kRunGroups;
  for (auto run = Run<T>::read(group, cols.split(group * kLanes), rows, cols, total);; group -= kRunGroups) {
    planes.write(run.values, group);
    uint32_t predictions[kRunGroups];
    run.predict(group, cols, header.base, model, predictions);
    uint32_t keys[kRunGroups];
    uint32_t symbols[kRunGroups];
    bool escapes = false;
#pragma unroll
    for (uint32_t i = 0; i < kRunGroups; ++i) {
      keys[i] = static_cast<uint32_t>(run.values[i] >> (16 * header.limb + header.shift)) & header.key_mask();
      symbols[i] = symbol_of(keys[i], predictions[i], header.window);
      escapes |= symbols[i] == header.escape();
    }
    // The next run is on its way from memory while this one is coded.
    if (group > first) {
      const Position start = run.start.col >= kRunValues ? Position{run.start.row, run.start.col - kRunValues}
                                                         : cols.split((group - kRunGroups) * kLanes);
      run = Run<T>::read(group - kRunGroups, start, rows, cols, total);
    }

    // Most runs are whole, have no escape and fit the slot, and one vote then spares each group those tests.
    if (__any_sync(kAllLanes, escapes || end - group < kRunGroups || writer.next < int{kRunValues})) {
#pragma unroll
      for (int i = kRunGroups - 1; i >= 0; --i) {
        if (group + i >= end) continue;
        writer.push<false>(symbols[i] == header.escape(), keys[i]);
        writer.put<false>(table[symbols[i]]);
      }
    } else {
#pragma unroll
      for (int i = kRunGroups - 1; i >= 0; --i) writer.put<true>(table[symbols[i]]);
    }
    if (group == first) break;
  }
  writer.finish();
  return slot_words(rows.grid) - writer.next;
}

}  // namespace tidemill::codec::cuda

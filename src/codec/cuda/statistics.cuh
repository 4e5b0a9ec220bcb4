// The encoder's look at a tile: its prediction terms, its sample and its model. The choices themselves are
// model.h's, as on the host.
#pragma once

#include "codec/cuda/sweep.cuh"

namespace tidemill::codec::cuda {

struct EncodeMemory {
  Model model;
  Totals totals;
  uint8_t nonzero_rows[kMaxTerms];
  Histogram counts[kCandidates];
  Fit fits[kCandidates];
  uint32_t key_sum;
  uint32_t key_count;
  uint32_t seen[RepeatProbe::kSetWords];
  uint32_t collisions;
  bool worth_it;
  struct alignas(8) Symbol {
    uint32_t entry;
    uint32_t reciprocal;
  } symbols[kMaxSymbols];
  uint32_t stream_words[kMaxStreams];

  __device__ void clear() {
    for (uint32_t i = threadIdx.x; i < kMaxTerms; i += kThreads) nonzero_rows[i] = 0;
    for (uint32_t i = threadIdx.x; i < RepeatProbe::kSetWords; i += kThreads) seen[i] = 0;
    for (uint32_t i = threadIdx.x; i < kCandidates * kBins; i += kThreads) counts[i / kBins][i % kBins] = 0;
    if (threadIdx.x == 0) key_sum = key_count = collisions = 0;
  }
};

// The packed copy of a tile, by live row.
struct LiveRows {
  std::byte* copy;
  Grid grid;
  // Null when every row is live.
  const uint16_t* live;

  __device__ std::byte* row(uint32_t index) const {
    return copy + (live != nullptr ? live[index] : index) * grid.row_bytes();
  }

  __device__ uint32_t key(Position value, const AnsHeader& header) const {
    std::byte* start = row(value.row);
    const uint32_t head = grid.width == 1 ? *at<uint8_t>(start, value.col)
                                          : *at<uint16_t>(start, value.col * grid.width + 2 * header.limb);
    return head >> header.shift & header.key_mask();
  }
};

// Returns how many rows are live.
__device__ inline uint32_t map_rows(uint32_t rows, EncodeMemory& memory) {
  if (rows > kMaxTerms) return rows;
  for (uint32_t word = warp(); word < 4 * pieces(rows, 128); word += kWarps) {
    const uint32_t set = __ballot_sync(kAllLanes, memory.nonzero_rows[32 * word + lane()] != 0);
    if (lane() == 0) memory.model.row_map[word] = set;
  }
  memory.model.list_live_rows(rows);
  return memory.model.live_rows;
}

__device__ inline bool finds_repeats(const Survey& survey, LiveRows rows, EncodeMemory& memory) {
  const RepeatProbe probe{survey.live_rows, survey.grid.row_bytes() / 8};
  for (uint32_t i = threadIdx.x; i < probe.count(); i += kThreads) {
    const Position word = probe.word(i);
    const uint32_t bit = RepeatProbe::bit(read_word(rows.row(word.row) + 8 * word.col, 8));
    if ((atomicOr(&memory.seen[bit / 32], 1U << bit % 32) >> bit % 32 & 1) != 0)
      atomicAdd(&memory.collisions, 1U);
  }
  __syncthreads();
  return probe.found(memory.collisions);
}

__device__ inline void find_terms(const Survey& survey, LiveRows rows, Model& model) {
  if (survey.candidates() <= kByRow) return;
  const AnsHeader fine = survey.open(kFineKey, 0);
  for (uint32_t row = common_warp(); row < survey.live_rows; row += kWarps) {
    uint32_t sum = 0;
    uint32_t nonzero = 0;
#pragma unroll 8
    for (uint32_t col = lane(); col < survey.grid.cols; col += kLanes) {
      const uint32_t key = rows.key({row, col}, fine);
      sum += key;
      nonzero += key != 0;
    }
    sum = sum_over_warp(sum);
    nonzero = sum_over_warp(nonzero);
    if (lane() == 0) model.row_terms[row] = rounded_mean(sum, nonzero);
  }
  __syncthreads();
  if (survey.candidates() <= kByRowAndColumn) return;
  const Divider sample = Divider::by(survey.column_sample());
  for (uint32_t col = threadIdx.x; col < survey.grid.cols; col += kThreads) {
    int sum = 0;
#pragma unroll 8
    for (uint32_t i = 0; i < sample.divisor; ++i) {
      const uint32_t row =
          sample.split(i * survey.live_rows).row;  // column_sample_row, without its division.
      sum += deviation(rows.key({row, col}, fine), model.row_terms[row]);
    }
    model.col_terms[col] = column_term(sum, sample.divisor);
  }
  __syncthreads();
}

// Whether coding is worth it. If so, the model and the symbols are ready.
__device__ inline bool choose_model(const Survey& survey, LiveRows rows, EncodeMemory& memory) {
  Model& model = memory.model;
  const AnsHeader fine = survey.open(kFineKey, 0);
  uint32_t sum = 0;
  uint32_t nonzero = 0;
  for (uint32_t i = threadIdx.x; i < survey.samples(); i += kThreads) {
    const uint32_t key = rows.key(survey.sample(i), fine);
    sum += key;
    nonzero += key != 0;
  }
  atomicAdd(&memory.key_sum, sum);
  atomicAdd(&memory.key_count, nonzero);
  __syncthreads();

  const uint32_t centre = rounded_mean(memory.key_sum, memory.key_count);
#pragma unroll 1
  for (uint32_t candidate = 0; candidate < survey.candidates(); ++candidate) {
    const AnsHeader open = survey.open(candidate, centre);
    for (uint32_t i = threadIdx.x; i < survey.samples(); i += kThreads) {
      const Position value = survey.sample(i);
      atomicAdd(&memory.counts[candidate]
                              [symbol_of(rows.key(value, open), model.predict(open, value), open.window)],
                1U);
    }
  }
  __syncthreads();
  if (lane() == 0 && warp() < survey.candidates()) {
    memory.fits[warp()] = fit(survey, survey.open(warp(), centre), memory.counts[warp()]);
  }
  __syncthreads();
  if (threadIdx.x == 0) {
    const uint32_t best = smallest(memory.fits, survey.candidates());
    memory.worth_it = worth_coding(memory.fits[best], survey.grid);
    model.header = memory.fits[best].header;
    model.live_rows = survey.live_rows;
    model.lay_out(survey.grid);
    share_slots(memory.counts[best], model.header.symbols(), survey.samples(), model.starts);
  }
  __syncthreads();
  if (threadIdx.x < model.header.symbols()) {
    const uint32_t entry = encode_entry(model.starts, threadIdx.x);
    memory.symbols[threadIdx.x] = {entry, Divider::by(entry & 0xFFFF).reciprocal};
  }
  __syncthreads();
  return memory.worth_it;
}

}  // namespace tidemill::codec::cuda

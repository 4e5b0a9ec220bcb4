// The encoder's look at a tile: its live rows, its sample and its model. The choices themselves are
// model.h's, as on the host.
#pragma once

#include "codec/cuda/stream_encoder.cuh"
#include "codec/cuda/sweep.cuh"
#include "codec/cuda/terms.cuh"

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
  // The terms are found before the symbols are made.
  union {
    SampledRow sampled_rows[kMaxColumnSample];
    Symbol symbols[kMaxSymbols];
  };
  uint32_t stream_words[kMaxStreams];

  __device__ void clear() {
    for (uint32_t i = threadIdx.x; i < kMaxTerms; i += kThreads) nonzero_rows[i] = 0;
    for (uint32_t i = threadIdx.x; i < RepeatProbe::kSetWords; i += kThreads) seen[i] = 0;
    for (uint32_t i = threadIdx.x; i < kCandidates * kBins; i += kThreads) counts[i / kBins][i % kBins] = 0;
    if (threadIdx.x == 0) key_sum = key_count = collisions = 0;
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
#pragma unroll 1
  for (uint32_t i = threadIdx.x; i < probe.count(); i += kThreads) {
    const Position word = probe.word(i);
    std::byte* from = rows.row(word.row) + 8 * word.col;
    const uint32_t bit =
        RepeatProbe::bit(survey.grid.row_bytes() % 8 == 0 ? *at<uint64_t>(from, 0)
                                                          : Piece<uint8_t>::read(from).words.values[0]);
    if ((atomicOr(&memory.seen[bit / 32], 1U << bit % 32) >> bit % 32 & 1) != 0)
      atomicAdd(&memory.collisions, 1U);
  }
  __syncthreads();
  return probe.found(memory.collisions);
}

// Whether coding is worth it. If so, the model and the symbols are ready.
__device__ inline bool choose_model(const Survey& survey, LiveRows rows, EncodeMemory& memory) {
  Model& model = memory.model;
  const AnsHeader fine = survey.open(kFineKey, 0);
  KeyTally tally;
  for (uint32_t i = threadIdx.x; i < survey.samples(); i += kThreads)
    tally.add(rows.key(survey.sample(i), fine));
  atomicAdd(&memory.key_sum, tally.sum);
  atomicAdd(&memory.key_count, tally.nonzero);
  __syncthreads();

  const uint32_t centre = rounded_mean(memory.key_sum, memory.key_count);
#pragma unroll 1
  for (uint32_t candidate = 0; candidate < survey.candidates(); ++candidate) {
    const AnsHeader open = survey.open(candidate, centre);
    for (uint32_t i = threadIdx.x; i < survey.samples(); i += kThreads) {
      const Position value = survey.sample(i);
      const uint32_t prediction = open.base + (open.has(kHasRowTerms) ? model.row_terms[value.row] : 0) +
                                  (open.has(kHasColTerms) ? model.col_terms[value.col] : 0);
      atomicAdd(&memory.counts[candidate][symbol_of(rows.key(value, open), prediction, open.window)], 1U);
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
  if (threadIdx.x < model.header.symbols())
    memory.symbols[threadIdx.x] = Symbol::of(model.starts, threadIdx.x);
  model.clear_absent_terms(survey.grid);
  __syncthreads();
  return memory.worth_it;
}

}  // namespace tidemill::codec::cuda

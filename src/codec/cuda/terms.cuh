// The terms of the encoder's prediction: each row's mean key, and each column's mean deviation from those.
#pragma once

#include "codec/cuda/live_rows.cuh"
#include "codec/cuda/side_data.cuh"

namespace tidemill::codec::cuda {

// A row that the column terms are taken from: where it lies in the copy, and its term.
struct alignas(8) SampledRow {
  uint32_t offset;
  uint32_t term;
};

// The heads of two of the values in `words`, each at the bottom of a half. Each `i` gives another two.
template <typename T>
__device__ inline uint32_t two_heads(const uint32_t (&words)[4], uint32_t i) {
  if constexpr (sizeof(T) == 1) {
    return words[i / 2] >> i % 2 * 8;
  } else if constexpr (sizeof(T) == 2) {
    return words[i];
  } else {
    constexpr uint32_t kWords = sizeof(T) / 4;
    return __byte_perm(words[(2 * i + 1) * kWords - 1], words[(2 * i + 2) * kWords - 1], 0x7632);
  }
}

// What a mean is taken from. Keys of zero do not count towards it.
struct KeyTally {
  uint32_t sum = 0;
  uint32_t nonzero = 0;

  __device__ void add(uint32_t key) {
    sum += key;
    nonzero += key != 0;
  }

  // A float's key is in its top limb, its head.
  template <typename T>
  __device__ void add(Vector<T, 1> one, const AnsHeader& fine) {
    add(static_cast<uint32_t>(one.values[0] >> (sizeof(T) - 1) / 2 * 16) >> fine.shift & fine.key_mask());
  }

  // Takes two heads at a time, in the halves of a word. No fine key has over 13 bits, nor a byte's over 8, so
  // one vector's sums stay within their halves.
  template <typename T>
  __device__ void add(Vector<uint32_t, 4> vector, const AnsHeader& fine) {
    const uint32_t masks = 0x10001 * fine.key_mask();
    uint32_t sums = 0;
    uint32_t carries = 0;
#pragma unroll
    for (uint32_t i = 0; i < 8 / sizeof(T); ++i) {
      const uint32_t keys = two_heads<T>(vector.values, i) >> fine.shift & masks;
      sums += keys;
      carries += (keys + masks) & ~masks;
    }
    carries >>= fine.bits;
    sum += (sums & 0xFFFF) + (sums >> 16);
    nonzero += (carries & 0xFFFF) + (carries >> 16);
  }
};

// Each row is a whole number of Units.
template <typename T, typename Unit>
__device__ inline void find_row_terms(const Survey& survey, LiveRows rows, Model& model) {
  const AnsHeader fine = survey.open(kFineKey, 0);
  const uint32_t units = survey.grid.row_bytes() / sizeof(Unit);
  // Short rows share a warp, so that each lane has a few loads to make before the lanes add up.
  constexpr uint32_t kAhead = 4;
  uint32_t team = kLanes;
  uint32_t teams = 1;
  for (; team > 2 && units < kAhead * team; team /= 2) teams *= 2;
  const uint32_t member = lane() & (team - 1);

  for (uint32_t first = common_warp() * teams; first < survey.live_rows; first += kWarps * teams) {
    const uint32_t row = first + lane() * teams / kLanes;
    const bool has_row = row < survey.live_rows;
    const Unit* from = at<Unit>(rows.row(has_row ? row : 0), 0);
    KeyTally tally;
#pragma unroll 1
    for (uint32_t next = member; has_row && next < units; next += kAhead * team) {
      Unit taken[kAhead] = {};
#pragma unroll
      for (uint32_t i = 0; i < kAhead; ++i) {
        if (next + i * team < units) taken[i] = from[next + i * team];
      }
#pragma unroll
      for (const Unit unit : taken) tally.add<T>(unit, fine);
    }
#pragma unroll 1
    for (uint32_t distance = team / 2; distance > 0; distance /= 2) {
      tally.sum += __shfl_xor_sync(kAllLanes, tally.sum, distance);
      tally.nonzero += __shfl_xor_sync(kAllLanes, tally.nonzero, distance);
    }
    if (has_row && member == 0) model.row_terms[row] = rounded_mean(tally.sum, tally.nonzero);
  }
}

// Head is the type of a limb.
template <typename Head>
__device__ inline void find_column_terms(const Survey& survey, LiveRows rows, Model& model,
                                         const SampledRow* sampled) {
  const AnsHeader fine = survey.open(kFineKey, 0);
  for (uint32_t col = threadIdx.x; col < survey.grid.cols; col += kThreads) {
    std::byte* heads = rows.copy + col * survey.grid.width + 2 * fine.limb;
    int sum = 0;
#pragma unroll 8
    for (uint32_t i = 0; i < survey.column_sample(); ++i) {
      const SampledRow row = sampled[i];
      sum += deviation(uint32_t{*at<Head>(heads, row.offset)} >> fine.shift & fine.key_mask(), row.term);
    }
    model.col_terms[col] = column_term(sum, survey.column_sample());
  }
}

// Finds the terms that any candidate has. `sampled` is room in shared memory.
__device__ inline void find_terms(const Survey& survey, LiveRows rows, Model& model,
                                  SampledRow (&sampled)[kMaxColumnSample]) {
  if (survey.candidates() <= kByRow) return;
  with_value_type(survey.grid.width, [&](auto type) {
    using T = decltype(type);
    if (survey.grid.row_bytes() % kVectorBytes != 0)
      return find_row_terms<T, Vector<T, 1>>(survey, rows, model);
    find_row_terms<T, Vector<uint32_t, 4>>(survey, rows, model);
  });
  __syncthreads();

  if (survey.candidates() <= kByRowAndColumn) return;
  if (threadIdx.x < survey.column_sample()) {
    const uint32_t row = survey.column_sample_row(threadIdx.x);
    sampled[threadIdx.x] = {static_cast<uint32_t>(rows.row(row) - rows.copy), model.row_terms[row]};
  }
  __syncthreads();
  if (survey.grid.width == 1) {
    find_column_terms<uint8_t>(survey, rows, model, sampled);
  } else {
    find_column_terms<uint16_t>(survey, rows, model, sampled);
  }
  __syncthreads();
}

}  // namespace tidemill::codec::cuda

// rANS decoding without a gather, for AVX-512 with VBMI2 and at most kFewSymbols symbols: each lane finds its
// symbol by binary search through tables that stay in registers. A state is kept as two 16-bit halves, so one
// vector holds a whole group. Highway 1.0 has none of these 16-bit permutes, hence the intrinsics.
// Only simd_rans-inl.h includes this, for that one target.
#pragma once

#include <hwy/highway.h>

#include "codec/kernels.h"
#include "codec/model.h"

HWY_BEFORE_NAMESPACE();
namespace tidemill::codec::HWY_NAMESPACE {

inline constexpr int kSearchLevels = 6;
static_assert(1 << kSearchLevels == kFewSymbols);

struct SearchTable {
  // For each node of each level, the last slot of its left half.
  uint16_t bounds[kSearchLevels][32];
  uint16_t starts[kFewSymbols];
  uint16_t frequencies[kFewSymbols];
};

inline void make_search_table(const Starts& starts, AnsHeader header, uint32_t* memory) {
  const auto start = [&](uint32_t symbol) { return starts[lesser(symbol, header.symbols())]; };
  SearchTable table{};
  for (int level = 0; level < kSearchLevels; ++level) {
    for (uint32_t node = 0; node < 1U << level; ++node) {
      table.bounds[level][node] = start((2 * node + 1) << (kSearchLevels - 1 - level)) - 1;
    }
  }
  for (uint32_t symbol = 0; symbol < kFewSymbols; ++symbol) {
    table.starts[symbol] = start(symbol);
    table.frequencies[symbol] = start(symbol + 1) - start(symbol);
  }
  std::memcpy(memory, &table, sizeof table);
}

HWY_INLINE __m512i among_64(const uint16_t* table, __m512i index) {
  return _mm512_permutex2var_epi16(_mm512_loadu_si512(table), index, _mm512_loadu_si512(table + 32));
}

// Takes one group's symbols out of the states, and refills those that run low.
HWY_INLINE void advance(__m512i& high, __m512i& low, __m512i symbols, __m512i slots, const SearchTable& table,
                        const std::byte*& next) {
  const __m512i frequency = among_64(table.frequencies, symbols);
  const __m512i offset = _mm512_sub_epi16(slots, among_64(table.starts, symbols));
  // frequency * (state >> 12) + offset = 16 * frequency * high + rest, and both factors and rest fit 16 bits.
  const __m512i factor = _mm512_slli_epi16(frequency, 16 - kSlotBits);
  const __m512i rest =
      _mm512_add_epi16(_mm512_mullo_epi16(frequency, _mm512_srli_epi16(low, kSlotBits)), offset);
  low = _mm512_add_epi16(_mm512_mullo_epi16(factor, high), rest);
  high = _mm512_mulhi_epu16(factor, high);
  high = _mm512_mask_add_epi16(high, _mm512_cmplt_epu16_mask(low, rest), high, _mm512_set1_epi16(1));

  const __m512i above_15_bits = _mm512_shldi_epi16(high, low, 1);
  const __mmask32 starved = _mm512_testn_epi16_mask(above_15_bits, above_15_bits);
  high = _mm512_mask_mov_epi16(high, starved, low);
  low = _mm512_mask_expand_epi16(low, starved, _mm512_loadu_si512(next));
  next += 2 * hwy::PopCount(starved);
}

template <size_t N>
void decode_side_by_side(Cursor* cursors, size_t groups, uint32_t escape, const SearchTable& table) {
  namespace hn = hwy::HWY_NAMESPACE;
  const hn::ScalableTag<uint16_t> d;
  __m512i high[N];
  __m512i low[N];
  const std::byte* next[N];
#pragma GCC unroll 4
  for (size_t i = 0; i < N; ++i) {
    const hn::Vec<decltype(d)> first{_mm512_loadu_si512(&cursors[i].states[0])};
    const hn::Vec<decltype(d)> second{_mm512_loadu_si512(&cursors[i].states[16])};
    high[i] = hn::ConcatOdd(d, second, first).raw;
    low[i] = hn::ConcatEven(d, second, first).raw;
    next[i] = cursors[i].next;
  }
  for (size_t at = 0; at < groups * kLanes; at += kLanes) {
    __m512i slots[N];
    __m512i nodes[N];
#pragma GCC unroll 4
    for (size_t i = 0; i < N; ++i) {
      slots[i] = _mm512_and_si512(low[i], _mm512_set1_epi16(kSlots - 1));
      nodes[i] = _mm512_srli_epi16(_mm512_sub_epi16(_mm512_set1_epi16(table.bounds[0][0]), slots[i]), 15);
    }
#pragma GCC unroll 5
    for (int level = 1; level < kSearchLevels; ++level) {
#pragma GCC unroll 4
      for (size_t i = 0; i < N; ++i) {
        // The difference's sign bit, shifted in, chooses the child.
        const __m512i bounds = _mm512_permutexvar_epi16(nodes[i], _mm512_loadu_si512(table.bounds[level]));
        nodes[i] = _mm512_shldi_epi16(nodes[i], _mm512_sub_epi16(bounds, slots[i]), 1);
      }
    }
#pragma GCC unroll 4
    for (size_t i = 0; i < N; ++i) {
      prefetch_destination(cursors[i]);
      advance(high[i], low[i], nodes[i], slots[i], table, next[i]);
      _mm512_storeu_si512(cursors[i].symbols + at, nodes[i]);
      const uint32_t escapes = _mm512_cmpeq_epi16_mask(nodes[i], _mm512_set1_epi16(escape));
      next[i] = read_escapes(escapes, next[i], cursors[i].symbols + at);
    }
  }
#pragma GCC unroll 4
  for (size_t i = 0; i < N; ++i) {
    HWY_ALIGN uint16_t halves[2 * kLanes];
    hn::StoreInterleaved2(hn::Vec<decltype(d)>{low[i]}, hn::Vec<decltype(d)>{high[i]}, d, halves);
    std::memcpy(cursors[i].states.data(), halves, sizeof halves);
    cursors[i].next = next[i];
  }
}

inline void decode_by_search(std::span<Cursor> cursors, size_t groups, uint32_t escape,
                             const uint32_t* memory) {
  static constexpr std::array kByCount{decode_side_by_side<1>, decode_side_by_side<2>, decode_side_by_side<3>,
                                       decode_side_by_side<kMaxCursors>};
  kByCount[cursors.size() - 1](cursors.data(), groups, escape,
                               load<SearchTable>(reinterpret_cast<const std::byte*>(memory)));
}

}  // namespace tidemill::codec::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

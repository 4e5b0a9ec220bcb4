// The rANS loops for one Highway target. A group's 32 states live in a few vectors.
#if defined(TIDEMILL_CODEC_SIMD_RANS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TIDEMILL_CODEC_SIMD_RANS_INL_H
#undef TIDEMILL_CODEC_SIMD_RANS_INL_H
#else
#define TIDEMILL_CODEC_SIMD_RANS_INL_H
#endif

#include <hwy/highway.h>

#include <array>

#include "codec/kernels.h"
#include "codec/model.h"

#if HWY_TARGET == HWY_AVX3_DL
#include "codec/simd_search.h"
#elif HWY_TARGET == HWY_AVX2
#include "codec/simd_avx2.h"
#endif

#if HWY_TARGET != HWY_SCALAR
HWY_BEFORE_NAMESPACE();
namespace tidemill::codec::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

// States are below 2^31, so signed lanes do, and those compare and convert in one instruction everywhere.
using D32 = hn::ScalableTag<int32_t>;
using V32 = hn::Vec<D32>;
using Words = hn::Rebind<uint16_t, D32>;
inline constexpr size_t kPerVector = hn::MaxLanes(D32());
inline constexpr size_t kVectors = kLanes / kPerVector;

template <typename D>
HWY_INLINE hn::Vec<D> load_bytes(D d, const void* from) {
  return hn::BitCast(d, hn::LoadU(hn::Repartition<uint8_t, D>(), static_cast<const uint8_t*>(from)));
}

template <typename V>
HWY_INLINE void store_bytes(V v, void* to) {
  const hn::Repartition<uint8_t, hn::DFromV<V>> bytes;
  hn::StoreU(hn::BitCast(bytes, v), bytes, static_cast<uint8_t*>(to));
}

template <typename D>
HWY_INLINE uint32_t bits_of(D d, hn::Mask<D> mask) {
  std::array<uint8_t, 8> bits{};
  hn::StoreMaskBits(d, mask, bits.data());
  // A load wider than the store before it would stall.
  uint32_t set = 0;
  std::memcpy(&set, bits.data(), ceil_div(hn::MaxLanes(d), 8));
  return set;
}

#if !HWY_ARCH_X86 || HWY_TARGET > HWY_AVX3
// For each set of lanes, the byte shuffles that gather their words at the top and spread them from the
// bottom.
struct Shuffles {
  using Table = std::array<std::array<uint16_t, kPerVector>, 1 << kPerVector>;
  Table gather{};
  Table spread{};
};

alignas(64) inline constexpr Shuffles kShuffles = [] {
  Shuffles shuffles;
  for (uint32_t set = 0; set < 1U << kPerVector; ++set) {
    for (uint32_t lane = 0, rank = 0; lane < kPerVector; ++lane) {
      if ((set >> lane & 1) == 0) continue;
      shuffles.gather[set][kPerVector - count_ones(set) + rank] = 0x0100 + 0x0202 * lane;
      shuffles.spread[set][lane] = 0x0100 + 0x0202 * rank++;
    }
  }
  return shuffles;
}();
#endif

// push moves the low halves of the chosen states to just before `end`; pull shifts words into them.
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3

// Highway 1.0 has no Expand.
HWY_INLINE V32 push(V32 states, hn::Mask<D32> chosen, uint16_t*& end) {
  const auto count = static_cast<uint32_t>(hn::CountTrue(D32(), chosen));
  const __m256i words = _mm512_cvtepi32_epi16(_mm512_mask_compress_epi32(states.raw, chosen.raw, states.raw));
  end -= count;
  _mm256_mask_storeu_epi16(end, static_cast<__mmask16>(_bzhi_u32(0xFFFF, count)), words);
  return hn::IfThenElse(chosen, hn::ShiftRight<16>(states), states);
}

HWY_INLINE V32 pull(V32 states, hn::Mask<D32> chosen, const std::byte*& next) {
  const V32 words = hn::PromoteTo(D32(), load_bytes(Words(), next));
  next += 2 * hn::CountTrue(D32(), chosen);
  const V32 spread{_mm512_mask_expand_epi32(words.raw, chosen.raw, words.raw)};
  return hn::IfThenElse(chosen, hn::ShiftLeft<16>(states) | spread, states);
}

HWY_INLINE V32 gather(const uint32_t* table, V32 index) {
  return hn::GatherIndex(D32(), reinterpret_cast<const int32_t*>(table), index);
}

HWY_INLINE V32 look_up(const uint32_t* table, const uint32_t* index) {
  return gather(table, load_bytes(D32(), index));
}

HWY_INLINE V32 look_up_symbols(const uint32_t* table, const uint16_t* symbols, bool few) {
  const V32 index = hn::PromoteTo(D32(), hn::LoadU(Words(), symbols));
  if (!few) return gather(table, index);
  const auto among_32 = [&](const uint32_t* from) HWY_ATTR {
    return V32{_mm512_permutex2var_epi32(_mm512_loadu_si512(from), index.raw, _mm512_loadu_si512(from + 16))};
  };
  return hn::IfThenElse(index > hn::Set(D32(), 31), among_32(table + 32), among_32(table));
}

#elif HWY_TARGET == HWY_AVX2

HWY_INLINE V32 push(V32 states, hn::Mask<D32> chosen, uint16_t*& end) {
  return V32{avx2::push(states.raw, chosen.raw, end)};
}

HWY_INLINE V32 pull(V32 states, hn::Mask<D32> chosen, const std::byte*& next) {
  return V32{avx2::pull(states.raw, chosen.raw, next)};
}

HWY_INLINE V32 look_up(const uint32_t* table, const uint32_t* index) {
  return V32{avx2::look_up(table, index)};
}

HWY_INLINE V32 look_up_symbols(const uint32_t* table, const uint16_t* symbols, bool /*few*/) {
  return V32{avx2::look_up(table, symbols)};
}

#else

static_assert(kPerVector == 4);

HWY_INLINE V32 push(V32 states, hn::Mask<D32> chosen, uint16_t*& end) {
  const uint32_t set = bits_of(D32(), chosen);
  const auto words = hn::TruncateTo(Words(), hn::BitCast(hn::RebindToUnsigned<D32>(), states));
  hn::StoreU(hn::TableLookupBytes(words, hn::LoadU(Words(), kShuffles.gather[set].data())), Words(),
             end - kPerVector);
  end -= hwy::PopCount(set);
  return hn::IfThenElse(chosen, hn::ShiftRight<16>(states), states);
}

HWY_INLINE V32 pull(V32 states, hn::Mask<D32> chosen, const std::byte*& next) {
  const uint32_t set = bits_of(D32(), chosen);
  const auto words =
      hn::TableLookupBytes(load_bytes(Words(), next), hn::LoadU(Words(), kShuffles.spread[set].data()));
  next += 2 * hwy::PopCount(set);
  return hn::IfThenElse(chosen, hn::ShiftLeft<16>(states) | hn::PromoteTo(D32(), words), states);
}

// Broadcast loads and blends, since neither SSE4 nor NEON has a gather.
template <typename Index>
HWY_INLINE V32 look_up(const uint32_t* table, const Index* index) {
  const auto pair = [&](size_t i) HWY_ATTR {
    const auto both = hn::OddEven(hn::Set(D32(), table[index[i + 1]]), hn::Set(D32(), table[index[i]]));
    return hn::BitCast(hn::ScalableTag<uint64_t>(), both);
  };
  return hn::BitCast(D32(), hn::OddEven(pair(2), pair(0)));
}

HWY_INLINE V32 look_up_symbols(const uint32_t* table, const uint16_t* symbols, bool /*few*/) {
  return look_up(table, symbols);
}

#endif

// Highway's conversion also saturates, which on x86 lengthens each state's chain by four instructions.
HWY_INLINE V32 whole_part(hn::Vec<hn::RebindToFloat<D32>> small) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3
  return V32{_mm512_cvttps_epi32(small.raw)};
#elif HWY_TARGET == HWY_AVX2
  return V32{_mm256_cvttps_epi32(small.raw)};
#else
  return hn::ConvertTo(D32(), small);
#endif
}

// The symbols of two vectors of entries.
HWY_INLINE auto symbols_of(V32 low, V32 high) {
  const hn::ScalableTag<uint16_t> d;
#if HWY_TARGET == HWY_AVX2
  const V32 byte = hn::Set(D32(), 0xFF);
  return hn::Vec<decltype(d)>{
      _mm256_permute4x64_epi64(_mm256_packus_epi32((low & byte).raw, (high & byte).raw), 0xD8)};
#else
  return hn::ConcatEven(d, hn::BitCast(d, high), hn::BitCast(d, low)) & hn::Set(d, 0xFF);
#endif
}

HWY_INLINE V32 encode_step(V32 state, V32 entry, uint16_t*& end) {
  const D32 d;
  const hn::RebindToFloat<D32> floats;
  const V32 frequency = entry & hn::Set(d, 0xFFFF);
  state = push(state, state > hn::ShiftLeft<31 - kSlotBits>(frequency) - hn::Set(d, 1), end);
  // The quotient is under 2^19 and the reciprocal 2^-21 too small, which outweighs three roundings of any
  // mode. So the estimate is the quotient or one less, and the remainder tells which.
  const auto reciprocal = hn::Set(floats, 1.0F - 0x1p-21F) / hn::ConvertTo(floats, frequency);
  const V32 quotient = whole_part(hn::ConvertTo(floats, state) * reciprocal);
  const V32 remainder = state - quotient * frequency;
  const V32 next = hn::ShiftLeft<kSlotBits>(quotient) + hn::ShiftRight<16>(entry) + remainder;
  return hn::IfThenElse(frequency > remainder, next, next + (hn::Set(d, kSlots) - frequency));
}

HWY_INLINE uint32_t lanes_equal(const uint16_t* symbols, uint32_t symbol) {
  const hn::ScalableTag<uint16_t> d;
  uint32_t lanes = 0;
  for (size_t i = 0; i < kLanes; i += hn::MaxLanes(d)) {
    lanes |= bits_of(d, hn::LoadU(d, symbols + i) == hn::Set(d, symbol)) << i;
  }
  return lanes;
}

inline uint16_t* encode(const uint16_t* symbols, const uint16_t* heads, size_t groups, AnsHeader header,
                        const uint32_t* table, uint16_t* end) {
  const D32 d;
  const bool few = header.symbols() <= kFewSymbols;
  V32 states[kVectors];
  for (V32& state : states) state = hn::Set(d, kLowestState);
  for (size_t first = groups * kLanes; first > 0;) {
    first -= kLanes;
    for (uint32_t escapes = lanes_equal(symbols + first, header.escape()); HWY_UNLIKELY(escapes != 0);) {
      const int lane = 31 - std::countl_zero(escapes);
      *--end = heads[first + lane] >> header.shift & header.key_mask();
      escapes ^= 1U << lane;
    }
    V32 entries[kVectors];
#pragma GCC unroll 8
    for (size_t i = 0; i < kVectors; ++i)
      entries[i] = look_up_symbols(table, symbols + first + i * kPerVector, few);
#pragma GCC unroll 8
    for (size_t i = 1; i <= kVectors; ++i) {
      states[kVectors - i] = encode_step(states[kVectors - i], entries[kVectors - i], end);
    }
  }
  end -= kStateWords;
#pragma GCC unroll 8
  for (size_t i = 0; i < kVectors; ++i) store_bytes(states[i], end + 2 * i * kPerVector);
  return end;
}

// Advances the states, and leaves in `slots` what the next step looks up.
HWY_INLINE void decode_step(V32 entry, V32 lowest, uint32_t* states, uint32_t* slots,
                            const std::byte*& next) {
  const D32 d;
  const hn::RebindToUnsigned<D32> du;
  const auto frequency = hn::ShiftRight<20>(hn::BitCast(du, entry));
  const auto scaled = frequency * hn::ShiftRight<kSlotBits>(load_bytes(du, states));
  V32 state = hn::BitCast(d, scaled) + (hn::ShiftRight<8>(entry) & hn::Set(d, 0xFFF));
  state = pull(state, state < lowest, next);
  store_bytes(state, states);
  store_bytes(state & hn::Set(d, kSlots - 1), slots);
}

// The streams take turns, so that one's look-ups overlap another's arithmetic.
inline void decode_by_look_up(std::span<Cursor> cursors, size_t groups, uint32_t escape,
                              const uint32_t* table) {
  const hn::ScalableTag<uint16_t> d16;
  // GCC compares with a constant that it can see in two instructions.
  uint32_t hidden = kLowestState;
  asm("" : "+r"(hidden));
  const V32 lowest = hn::Set(D32(), hidden);
  HWY_ALIGN uint32_t slots[kMaxCursors][kLanes];
  for (size_t stream = 0; stream < cursors.size(); ++stream) {
    for (size_t lane = 0; lane < kLanes; ++lane) slots[stream][lane] = cursors[stream].states[lane] % kSlots;
  }
  for (size_t at = 0; at < groups * kLanes; at += kLanes) {
    for (size_t stream = 0; stream < cursors.size(); ++stream) {
      Cursor& cursor = cursors[stream];
      const std::byte* next = cursor.next;
      uint16_t* symbols = cursor.symbols + at;
      prefetch_destination(cursor);
      V32 entries[kVectors];
#pragma GCC unroll 8
      for (size_t i = 0; i < kVectors; ++i) entries[i] = look_up(table, &slots[stream][i * kPerVector]);
      auto escapes = hn::FirstN(d16, 0);
#pragma GCC unroll 4
      for (size_t i = 0; i < kVectors; i += 2) {
        const auto both = symbols_of(entries[i], entries[i + 1]);
        hn::StoreU(both, d16, symbols + i * kPerVector);
        escapes = hn::Or(escapes, both == hn::Set(d16, escape));
      }
#pragma GCC unroll 8
      for (size_t i = 0; i < kVectors; ++i) {
        decode_step(entries[i], lowest, &cursor.states[i * kPerVector], &slots[stream][i * kPerVector], next);
      }
      if (HWY_UNLIKELY(!hn::AllFalse(d16, escapes)))
        next = read_escapes(lanes_equal(symbols, escape), next, symbols);
      cursor.next = next;
    }
  }
}

inline void make_decode_table(const Starts& starts, AnsHeader header, uint32_t* table) {
#if HWY_TARGET == HWY_AVX3_DL
  if (header.symbols() <= kFewSymbols) return make_search_table(starts, header, table);
#endif
  const V32 steps = hn::ShiftLeft<8>(hn::Iota(D32(), 0));
  for (uint32_t symbol = 0; symbol < header.symbols(); ++symbol) {
    // What runs over a symbol's last slot is overwritten by the next symbol.
    for (uint32_t slot = starts[symbol]; slot < starts[symbol + 1]; slot += kPerVector) {
      store_bytes(hn::Set(D32(), decode_entry(starts, symbol, slot)) + steps, table + slot);
    }
  }
}

inline void decode(std::span<Cursor> cursors, size_t groups, AnsHeader header, const uint32_t* table) {
#if HWY_TARGET == HWY_AVX3_DL
  if (header.symbols() <= kFewSymbols) return decode_by_search(cursors, groups, header.escape(), table);
#endif
  decode_by_look_up(cursors, groups, header.escape(), table);
}

}  // namespace tidemill::codec::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif
#endif

// Steps of the rANS loops, and the bit planes, in AVX2's own instructions: Highway's portable forms need up
// to half as many again. Only simd_rans-inl.h includes this, for that one target.
#pragma once

#include <hwy/highway.h>

#include <array>

#include "codec/kernels.h"

HWY_BEFORE_NAMESPACE();
namespace tidemill::codec::HWY_NAMESPACE::avx2 {

HWY_INLINE __m256i load_vector(const void* from) {
  return _mm256_loadu_si256(static_cast<const __m256i*>(from));
}

HWY_INLINE __m128i load_half(const void* from) {
  return _mm_loadu_si128(static_cast<const __m128i*>(from));
}

HWY_INLINE __m256i load_twice(const void* from) {
  return _mm256_broadcastsi128_si256(load_half(from));
}

HWY_INLINE void store_vector(void* to, __m256i vector) {
  _mm256_storeu_si256(static_cast<__m256i*>(to), vector);
}

// For each set of eight lanes, a byte shuffle. One spreads the next words to those lanes. The other gathers
// their low halves, each within its half of the vector, to where the OR of the halves has them at its top.
struct Shuffles {
  using Table = std::array<std::array<uint16_t, 16>, 256>;
  Table spread;
  Table gather;
};

alignas(64) inline constexpr Shuffles kShuffles = [] {
  Shuffles shuffles{};
  for (uint32_t set = 0; set < 256; ++set) {
    shuffles.spread[set].fill(0x8080);
    shuffles.gather[set].fill(0x8080);
    for (uint32_t lane = 0, rank = 0; lane < 8; ++lane) {
      if ((set >> lane & 1) == 0) continue;
      shuffles.spread[set][2 * lane] = 0x0100 + 0x0202 * rank++;
      shuffles.gather[set][(lane < 4 ? 8 : 16) - count_ones(set >> lane)] = 0x0100 + 0x0404 * (lane % 4);
    }
  }
  return shuffles;
}();

// Two and a half loads a cycle set the pace, so indices are read in pairs. This is nearly twice as fast as
// the gather instruction on AMD's cores.
template <typename Index>
HWY_INLINE __m256i look_up(const uint32_t* table, const Index* index) {
  using Pair = hwy::UnsignedFromSize<2 * sizeof(Index)>;
  const auto four = [&](const Index* from) HWY_ATTR {
    auto first = load<Pair>(reinterpret_cast<const std::byte*>(from));
    auto second = load<Pair>(reinterpret_cast<const std::byte*>(from + 2));
    asm("" : "+r"(first), "+r"(second));  // Or the compiler would load each half by itself.
    __m128i entries = _mm_cvtsi32_si128(table[static_cast<Index>(first)]);
    entries = _mm_insert_epi32(entries, table[first >> 8 * sizeof(Index)], 1);
    entries = _mm_insert_epi32(entries, table[static_cast<Index>(second)], 2);
    return _mm_insert_epi32(entries, table[second >> 8 * sizeof(Index)], 3);
  };
  return _mm256_set_m128i(four(index + 4), four(index));
}

HWY_INLINE size_t lanes_of(__m256i mask) {
  return static_cast<uint32_t>(_mm256_movemask_ps(_mm256_castsi256_ps(mask)));
}

HWY_INLINE __m256i push(__m256i states, __m256i chosen, uint16_t*& end) {
  const size_t set = lanes_of(chosen);
  const __m256i words = _mm256_shuffle_epi8(states, load_vector(&kShuffles.gather[set]));
  const __m128i both = _mm_or_si128(_mm256_extracti128_si256(words, 1), _mm256_castsi256_si128(words));
  std::memcpy(end - 8, &both, sizeof both);
  end -= _mm_popcnt_u64(set);
  return _mm256_srlv_epi32(states, _mm256_and_si256(chosen, _mm256_set1_epi32(16)));
}

HWY_INLINE __m256i pull(__m256i states, __m256i chosen, const std::byte*& next) {
  const size_t set = lanes_of(chosen);
  const __m256i words = _mm256_shuffle_epi8(load_twice(next), load_vector(&kShuffles.spread[set]));
  next += 2 * _mm_popcnt_u64(set);
  return _mm256_or_si256(_mm256_sllv_epi32(states, _mm256_and_si256(chosen, _mm256_set1_epi32(16))), words);
}

// With a group's low bytes in one vector and its high bytes in another, a plane is a shift and a move.
HWY_INLINE void pack_bytes(const uint16_t* limbs, size_t groups, uint32_t mask, std::byte* planes) {
  const __m256i apart = _mm256_broadcastsi128_si256(_mm_set_epi64x(0x0F0D0B0907050301, 0x0E0C0A0806040200));
  for (const uint16_t* const end = limbs + groups * kLanes; limbs != end; limbs += kLanes) {
    const __m256i first =
        _mm256_shuffle_epi8(_mm256_set_m128i(load_half(limbs + 16), load_half(limbs)), apart);
    const __m256i second =
        _mm256_shuffle_epi8(_mm256_set_m128i(load_half(limbs + 24), load_half(limbs + 8)), apart);
    const __m256i bytes[2] = {_mm256_unpacklo_epi64(first, second), _mm256_unpackhi_epi64(first, second)};
#pragma GCC unroll 16
    for (int bit = 0; bit < 16; ++bit) {
      if ((mask >> bit & 1) == 0) continue;
      store(planes, _mm256_movemask_epi8(_mm256_slli_epi16(bytes[bit / 8], 7 - bit % 8)));
      planes += 4;
    }
  }
}

inline void pack(const uint16_t* limbs, size_t groups, uint32_t mask, std::byte* planes) {
  // The usual masks, five low bits with or without a sign, are passed as constants.
  if (mask == 0x801F) return pack_bytes(limbs, groups, 0x801F, planes);
  if (mask == 0x001F) return pack_bytes(limbs, groups, 0x001F, planes);
  pack_bytes(limbs, groups, mask, planes);
}

// Whether `unpack` takes this mask: its bits fit a byte, and a group's planes fill half a vector.
constexpr bool unpacks(uint32_t mask) {
  return (mask & ~0x807FU) == 0 && count_ones(mask) >= 4;
}

// Exchanges the bits of `mask` with those `distance` above them.
HWY_INLINE __m256i exchange(__m256i bits, uint32_t mask, int distance) {
  const __m256i differ =
      _mm256_and_si256(_mm256_xor_si256(bits, _mm256_srli_epi32(bits, distance)), _mm256_set1_epi32(mask));
  return _mm256_xor_si256(_mm256_xor_si256(bits, differ), _mm256_slli_epi32(differ, distance));
}

// Eight lanes' bytes of the planes are a square of bits, and its transpose is a byte for each lane, with the
// sign as bit 7. A vector holds a group's four squares.
inline void unpack(const std::byte* planes, size_t groups, uint32_t mask, uint16_t* limbs) {
  const size_t group_bytes = 4 * count_ones(mask);
  // Rows 0 to 3 come from the group's first 16 bytes and the rest from its last 16. 0x80 selects zero.
  std::array<uint32_t, 2> rows{};
  for (uint32_t row = 0, plane = 0; row < 8; ++row) {
    const bool present = (mask >> (row == 7 ? 15 : row) & 1) != 0;
    const uint32_t offset = present ? 4 * plane++ - (row < 4 ? 0 : group_bytes - 16) : 0x80;
    rows[row / 4] |= offset << 8 * (row % 4);
  }
  // In this order, widening the bytes puts the lanes in theirs.
  const __m256i squares = _mm256_setr_epi64x(0, 0x0202020202020202, 0x0101010101010101, 0x0303030303030303);
  const __m256i upper_rows = _mm256_add_epi8(_mm256_set1_epi32(rows[0]), squares);
  const __m256i lower_rows = _mm256_add_epi8(_mm256_set1_epi32(rows[1]), squares);
  const __m256i nibble = _mm256_set1_epi8(0x0F);
  const __m256i wanted = _mm256_set1_epi16(mask);
  for (size_t group = 0; group < groups; ++group, planes += group_bytes, limbs += kLanes) {
    prefetch_later(planes, groups * group_bytes);
    const __m256i upper = _mm256_shuffle_epi8(load_twice(planes), upper_rows);
    const __m256i lower = _mm256_shuffle_epi8(load_twice(planes + group_bytes - 16), lower_rows);
    __m256i bytes =
        _mm256_or_si256(_mm256_and_si256(nibble, _mm256_srlv_epi32(upper, _mm256_set1_epi64x(4LL << 32))),
                        _mm256_andnot_si256(nibble, _mm256_sllv_epi32(lower, _mm256_set1_epi64x(4))));
    bytes = exchange(exchange(bytes, 0x0000CCCC, 14), 0x00AA00AA, 7);
    store_vector(limbs, _mm256_and_si256(_mm256_unpacklo_epi8(bytes, bytes), wanted));
    store_vector(limbs + 16, _mm256_and_si256(_mm256_unpackhi_epi8(bytes, bytes), wanted));
  }
}

}  // namespace tidemill::codec::HWY_NAMESPACE::avx2
HWY_AFTER_NAMESPACE();

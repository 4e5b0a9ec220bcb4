// Compiled once for each Highway target, and chosen at run time. Groups pass through each step in
// blocks that stay in the first-level cache: short loops keep more work in flight than one long one would.
#include "base/simd_targets.h"
#include "codec/difference_kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "codec/difference_simd.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "codec/simd_rans-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tidemill::codec::HWY_NAMESPACE {
namespace {

#if HWY_TARGET == HWY_SCALAR || HWY_TARGET == HWY_EMU128

const DifferenceKernels* difference_kernels(uint32_t width) {
  return &scalar_difference_kernels(width);
}

#else

using Unsigned32 = hn::RebindToUnsigned<D32>;
using Floats = hn::RebindToFloat<D32>;

HWY_INLINE V32 splat(int32_t value) {
  return hn::Set(D32(), value);
}

// A lane whose count is outside 0 to 31 gets an unspecified value.
HWY_INLINE V32 shift_down(V32 v, V32 counts) {
  return hn::BitCast(D32(), hn::BitCast(Unsigned32(), v) >> hn::BitCast(Unsigned32(), counts));
}

HWY_INLINE V32 low_bits(V32 v, V32 count) {
  return hn::AndNot(splat(-1) << count, v);
}

// The chosen lanes' words go to `end`, or come from just before `next`. The first lane's lies last.
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3

HWY_INLINE void push_raw(V32 words, hn::Mask<D32> chosen, std::byte*& end) {
  const auto count = static_cast<int32_t>(hn::CountTrue(D32(), chosen));
  const __m512i packed = _mm512_mask_compress_epi32(words.raw, chosen.raw, words.raw);
  store_bytes(V32{_mm512_permutexvar_epi32((splat(count - 1) - hn::Iota(D32(), 0)).raw, packed)}, end);
  end += 4 * count;
}

HWY_INLINE V32 pull_raw(hn::Mask<D32> chosen, const std::byte*& next) {
  const V32 words = hn::Reverse(D32(), load_bytes(D32(), next - sizeof(V32)));
  next -= 4 * hn::CountTrue(D32(), chosen);
  return V32{_mm512_mask_expand_epi32(words.raw, chosen.raw, words.raw)};
}

#else

// For each set of lanes, where each lane of the result comes from.
struct RawOrders {
  using Table = std::array<std::array<int32_t, kPerVector>, 1 << kPerVector>;
  Table push{};
  Table pull{};
};

alignas(64) constexpr RawOrders kRawOrders = [] {
  RawOrders orders;
  for (uint32_t set = 0; set < 1U << kPerVector; ++set) {
    for (int32_t lane = 0, rank = 0; lane < int32_t{kPerVector}; ++lane) {
      if ((set >> lane & 1) == 0) continue;
      orders.push[set][count_ones(set >> lane) - 1] = lane;
      orders.pull[set][lane] = int32_t{kPerVector} - ++rank;
    }
  }
  return orders;
}();

HWY_INLINE void push_raw(V32 words, hn::Mask<D32> chosen, std::byte*& end) {
  const size_t set = bits_of(D32(), chosen);
  store_bytes(hn::TableLookupLanes(words, hn::SetTableIndices(D32(), kRawOrders.push[set].data())), end);
  end += 4 * hwy::PopCount(set);
}

HWY_INLINE V32 pull_raw(hn::Mask<D32> chosen, const std::byte*& next) {
  const size_t set = bits_of(D32(), chosen);
  const V32 words = load_bytes(D32(), next - sizeof(V32));
  next -= 4 * hwy::PopCount(set);
  return hn::TableLookupLanes(words, hn::SetTableIndices(D32(), kRawOrders.pull[set].data()));
}

#endif

HWY_INLINE void write_raw(CoderState& state, size_t lane, V32 raw, V32 count, std::byte*& end) {
  const V32 spare = load_bytes(D32(), &state.spare[lane]);
  const V32 held = load_bytes(D32(), &state.held[lane]);
  const V32 over = (held + count) & splat(31);
  push_raw(spare << (count - over) | shift_down(raw, over), held > over, end);
  store_bytes(low_bits(spare << count | raw, over), &state.spare[lane]);
  store_bytes(over, &state.held[lane]);
}

// Bits above `count` are unspecified.
HWY_INLINE V32 read_raw(CoderState& state, size_t lane, V32 count, const std::byte*& next) {
  const V32 spare = load_bytes(D32(), &state.spare[lane]);
  const V32 held = load_bytes(D32(), &state.held[lane]);
  const auto lacking = count > held;
  const V32 words = pull_raw(lacking, next);
  store_bytes(hn::IfThenElse(lacking, shift_down(words, count - held), shift_down(spare, count)),
              &state.spare[lane]);
  store_bytes((held - count) & splat(31), &state.held[lane]);
  return spare | words << held;
}

// Fetches what lies ahead of a block, a little at each step of a loop that would leave memory idle.
template <size_t kStep>
class Fetcher {
 public:
  Fetcher(const std::byte* values, const std::byte* base, Lookahead ahead)
      : values_(reinterpret_cast<uintptr_t>(values) + ahead.values),
        base_(reinterpret_cast<uintptr_t>(base) + ahead.base) {}

  HWY_INLINE void operator()(size_t step) const {
    for (size_t line = 0; line < kStep; line += 64) {
      __builtin_prefetch(reinterpret_cast<const void*>(values_ + step * kStep + line), 0, 2);
      __builtin_prefetch(reinterpret_cast<const void*>(base_ + step * kStep + line), 0, 2);
    }
  }

 private:
  uintptr_t values_;
  uintptr_t base_;
};

// The symbol of a difference d, from the float (d + 1/2) * 2^kScale or its magnitude, and -1 if d is
// negative. The float's exponent and next bit count the symbols, except that nothing lies between 1/2 and
// 3/2.
template <int kScale>
HWY_INLINE V32 symbols_from(hn::Vec<Floats> halves, V32 sign) {
  const hn::ScalableTag<uint16_t> d;
  const V32 keys = hn::ShiftRight<21>(hn::BitCast(D32(), halves)) & splat(0x3FE);
  return hn::BitCast(D32(), hn::SaturatedSub(hn::BitCast(d, keys), hn::Set(d, 4 * (127 + kScale)))) - sign;
}

constexpr size_t kBlockGroups = 16;
constexpr size_t kBlockWords = kBlockGroups * kGroupWords;

// Turns each bin into its number of raw bits.
template <typename Fetch>
void encode_symbols(uint32_t* turns, size_t groups, const uint32_t* table, Fetch fetch,
                    SeriesWriter& writer) {
  uint16_t* end = writer.coded;
  for (size_t first = groups * kGroupWords; first > 0;) {
    first -= kLanes;
    fetch(first / kLanes);
    V32 entries[kVectors];
#pragma GCC unroll 8
    for (size_t i = 0; i < kVectors; ++i) entries[i] = look_up(table, turns + first + i * kPerVector);
#pragma GCC unroll 8
    for (size_t back = 1; back <= kVectors; ++back) {
      const size_t i = kVectors - back;
      uint32_t* states = &writer.state.ans[first % kGroupWords + i * kPerVector];
      store_bytes(encode_step(load_bytes(D32(), states), entries[i] & splat(EncodeEntry::kSlotsMask), end),
                  states);
      store_bytes(hn::ShiftRight<EncodeEntry::kRawBitsShift>(entries[i]) & splat(31),
                  turns + first + i * kPerVector);
    }
  }
  writer.coded = end;
}

// Turns each context, times kSlots, into its entry. One more group's turns are overwritten.
template <typename Fetch>
bool decode_symbols(uint32_t* turns, size_t groups, SeriesHeader header, const uint32_t* table, Fetch fetch,
                    SeriesReader& reader) {
  const V32 coarseness = splat(header.coarseness);
  const auto find_units = [&](V32 states, uint32_t* at) HWY_ATTR {
    store_bytes(shift_down(load_bytes(D32(), at) | (states & splat(kSlots - 1)), coarseness), at);
  };
  for (size_t i = 0; i < kGroupWords; i += kPerVector)
    find_units(load_bytes(D32(), &reader.state.ans[i]), turns + i);
  // GCC compares with a constant that it can see in two instructions.
  int32_t lowest = kLowestState;
  asm("" : "+r"(lowest));
  const std::byte* next = reader.coded;
  const std::byte* const end = reader.coded_end;
  for (size_t first = 0; first < groups * kGroupWords && next <= end; first += kLanes) {
    fetch(first / kLanes);
    V32 entries[kVectors];
#pragma GCC unroll 8
    for (size_t i = 0; i < kVectors; ++i) entries[i] = look_up(table, turns + first + i * kPerVector);
#pragma GCC unroll 8
    for (size_t i = 0; i < kVectors; ++i) {
      uint32_t* states = &reader.state.ans[first % kGroupWords + i * kPerVector];
      V32 state = load_bytes(D32(), states);
      state = hn::ShiftRight<kSlotBits>(state) *
                  (hn::ShiftRight<SymbolEntry::kFrequencyShift>(entries[i]) & splat(kSlots - 1)) +
              ((state - hn::ShiftRight<SymbolEntry::kStartShift>(entries[i])) & splat(kSlots - 1));
      state = pull(state, state < splat(lowest), next);
      store_bytes(state, states);
      store_bytes(entries[i], turns + first + i * kPerVector);
      find_units(state, turns + first + kGroupWords + i * kPerVector);
    }
  }
  reader.coded = next;
  return next <= end;
}

// The steps that depend on the width. A vector of lanes holds kPerLane vectors of turns.
template <typename Word>
struct Simd {
  using Narrow = hn::ScalableTag<Word>;
  static constexpr int kBits = 8 * sizeof(Word);
  static constexpr int kPerLane = 32 / kBits;
  static constexpr size_t kGroupLanes = lanes_in_group(sizeof(Word));
  static constexpr size_t kGroupBytes = 4 * kGroupLanes;
  using Fetch = Fetcher<kLanes * sizeof(Word)>;

  // SeriesHeader::context, for each word.
  class Contexts {
   public:
    explicit Contexts(SeriesHeader header)
        : mask_(hn::Set(Narrow(), static_cast<Word>((1 << header.bits) - 1))),
          lowest_(hn::Set(Narrow(), static_cast<Word>(header.lowest))),
          last_(hn::Set(Narrow(), static_cast<Word>(header.contexts - 1))),
          shift_(header.shift) {
      if (header.paired == 1) mask_ = hn::OddEven(mask_, hn::Zero(Narrow()));
    }

    HWY_INLINE V32 operator()(const std::byte* base) const {
      const auto exponents =
          hn::BitCast(Narrow(), shift_down(load_bytes(D32(), base), splat(shift_))) & mask_;
      return hn::BitCast(D32(), hn::Clamp(exponents - lowest_, hn::Zero(Narrow()), last_));
    }

   private:
    hn::Vec<Narrow> mask_;
    hn::Vec<Narrow> lowest_;
    hn::Vec<Narrow> last_;
    int shift_;
  };

  // Calls body(place) with each place in a lane as a constant.
  template <typename Body>
  static HWY_INLINE void for_each_place(const Body& body) {
    body(std::integral_constant<int, 0>());
    if constexpr (kPerLane >= 2) body(std::integral_constant<int, 1>());
    if constexpr (kPerLane == 4) {
      body(std::integral_constant<int, 2>());
      body(std::integral_constant<int, 3>());
    }
  }

  template <int kPlace>
  static HWY_INLINE V32 symbols_at(V32 changes) {
    if constexpr (kPerLane == 1) {
      const V32 sign = hn::ShiftRight<31>(changes);
      const V32 magnitude = changes ^ sign;
      // With the third bit from the top cleared, no rounding carries into the first two.
      const V32 leading = hn::AndNot(hn::ShiftRight<2>(magnitude), magnitude);
      return symbols_from<0>(hn::ConvertTo(Floats(), leading) + hn::Set(Floats(), 0.5F), sign);
    } else {
      V32 top = hn::ShiftLeft<32 - kBits*(kPlace + 1)>(changes);
      if constexpr (kPlace > 0) top = top & splat(-(1 << (32 - kBits)));
      return symbols_from<32 - kBits>(hn::ConvertTo(Floats(), top | splat(1 << (31 - kBits))),
                                      hn::ShiftRight<31>(top));
    }
  }

  template <int kPlace, int kScale>
  static HWY_INLINE V32 context_at(V32 contexts) {
    constexpr int kUp = kScale - kBits * kPlace;
    if constexpr (kPerLane == 1) return hn::ShiftLeft<kScale>(contexts);
    const V32 moved = hn::ShiftRight<std::max(-kUp, 0)>(hn::ShiftLeft<std::max(kUp, 0)>(contexts));
    return moved & splat((kMaxContexts - 1) << kScale);
  }

  static HWY_INLINE V32 differences(const std::byte* values, const std::byte* base) {
    return hn::BitCast(D32(), load_bytes(Narrow(), values) - load_bytes(Narrow(), base));
  }

  static void classify(const std::byte* values, const std::byte* base, size_t groups, SeriesHeader header,
                       uint32_t* bins) {
    const Contexts contexts_of(header);
    for (size_t group = 0; group < groups; ++group, bins += kGroupWords) {
#pragma GCC unroll 4
      for (size_t lane = 0; lane < kGroupLanes;
           lane += kPerVector, values += sizeof(V32), base += sizeof(V32)) {
        const V32 contexts = contexts_of(base);
        const V32 changes = differences(values, base);
        for_each_place([&](auto place) HWY_ATTR {
          const V32 first_bins = context_at<place, std::countr_zero(kContextBins)>(contexts);
          store_bytes(first_bins + symbols_at<place>(changes), bins + place * kGroupLanes + lane);
        });
      }
    }
  }

  static void encode_raw(const std::byte* values, const std::byte* base, size_t groups,
                         const uint32_t* counts, SeriesWriter& writer) {
    std::byte* end = writer.raw;
    for (size_t group = groups; group-- > 0;) {
#pragma GCC unroll 4
      for (size_t done = kPerVector; done <= kGroupLanes; done += kPerVector) {
        const size_t lane = kGroupLanes - done;
        const size_t at = group * kGroupBytes + 4 * lane;
        const V32 changes = differences(values + at, base + at);
        V32 raw = hn::Zero(D32());
        V32 total = hn::Zero(D32());
        for_each_place([&](auto place) HWY_ATTR {
          const V32 count = load_bytes(D32(), counts + group * kGroupWords + place * kGroupLanes + lane);
          const V32 bits = low_bits(hn::ShiftRight<kBits * place>(changes), count);
          raw = place == 0 ? bits : raw | bits << total;
          total = total + count;
        });
        write_raw(writer.state, lane, raw, total, end);
      }
    }
    writer.raw = end;
  }

  static void encode(const std::byte* values, const std::byte* base, size_t groups, SeriesHeader header,
                     const uint32_t* table, SeriesWriter& writer) {
    HWY_ALIGN uint32_t turns[kBlockWords];
    while (groups > 0) {
      const size_t count = std::min(groups, kBlockGroups);
      groups -= count;
      const size_t at = groups * kGroupBytes;
      classify(values + at, base + at, count, header, turns);
      encode_symbols(turns, count, table, Fetch(values + at, base + at, writer.ahead), writer);
      encode_raw(values + at, base + at, count, turns, writer);
    }
  }

  static void find_contexts(const std::byte* base, size_t groups, SeriesHeader header, uint32_t* turns) {
    const Contexts contexts_of(header);
    for (size_t group = 0; group < groups; ++group, turns += kGroupWords) {
#pragma GCC unroll 8
      for (size_t lane = 0; lane < kGroupLanes; lane += kPerVector, base += sizeof(V32)) {
        const V32 contexts = contexts_of(base);
        for_each_place([&](auto place) HWY_ATTR {
          store_bytes(context_at<place, kSlotBits>(contexts), turns + place * kGroupLanes + lane);
        });
      }
    }
  }

  static bool decode_raw(std::byte* values, const std::byte* base, size_t groups, const uint32_t* entries,
                         SeriesReader& reader) {
    const std::byte* next = reader.raw;
    const std::byte* const end = reader.raw_end;
    for (size_t group = 0; group < groups && next >= end; ++group, entries += kGroupWords) {
#pragma GCC unroll 4
      for (size_t lane = 0; lane < kGroupLanes;
           lane += kPerVector, values += sizeof(V32), base += sizeof(V32)) {
        const auto entry = [&](int place)
                               HWY_ATTR { return load_bytes(D32(), entries + place * kGroupLanes + lane); };
        V32 total = hn::Zero(D32());
        for (int place = 0; place < kPerLane; ++place) total = total + entry(place);
        V32 raw = read_raw(reader.state, lane, total & splat(31), next);
        V32 changes = hn::Zero(D32());
        for_each_place([&](auto place) HWY_ATTR {
          const V32 count = entry(place) & splat(31);
          V32 change = hn::ShiftRight<SymbolEntry::kTopShift>(entry(place)) << count | low_bits(raw, count);
          if constexpr (place + 1 < kPerLane) change = change & splat((1 << kBits) - 1);
          changes = changes | hn::ShiftLeft<kBits * place>(change);
          raw = shift_down(raw, count);
        });
        store_bytes(load_bytes(Narrow(), base) + hn::BitCast(Narrow(), changes), values);
      }
    }
    reader.raw = next;
    return next >= end;
  }

  static bool decode(std::byte* values, const std::byte* base, size_t groups, SeriesHeader header,
                     const uint32_t* table, SeriesReader& reader) {
    HWY_ALIGN uint32_t turns[kBlockWords + kGroupWords];
    std::fill_n(turns + std::min(groups, kBlockGroups) * kGroupWords, kGroupWords, 0);
    for (size_t first = 0; first < groups; first += kBlockGroups) {
      const size_t count = std::min(groups - first, kBlockGroups);
      const size_t at = first * kGroupBytes;
      find_contexts(base + at, count, header, turns);
      if (!decode_symbols(turns, count, header, table, Fetch(values + at, base + at, reader.ahead), reader) ||
          !decode_raw(values + at, base + at, count, turns, reader)) {
        return false;
      }
    }
    return true;
  }

  static size_t find_changes(const std::byte* values, const std::byte* base, size_t count, Lookahead ahead,
                             uint32_t* positions) {
    const hn::CappedTag<Word, kLanes> d;
    const Fetcher<kGroupBytes> fetch(values, base, ahead);
    size_t found = 0;
    size_t first = 0;
    for (; first + kGroupWords <= count; first += kGroupWords) {
      fetch(first / kGroupWords);
      uint64_t same = 0;
      for (size_t i = 0; i < kGroupWords; i += hn::MaxLanes(d)) {
        const size_t at = (first + i) * sizeof(Word);
        same |= uint64_t{bits_of(d, load_bytes(d, values + at) == load_bytes(d, base + at))} << i;
      }
      for (uint64_t rest = ~same; rest != 0; rest &= rest - 1)
        positions[found++] = first + std::countr_zero(rest);
    }
    for (; first < count; ++first) {
      if (load<Word>(values + first * sizeof(Word)) != load<Word>(base + first * sizeof(Word)))
        positions[found++] = first;
    }
    return found;
  }

  static constexpr DifferenceKernels kKernels{classify, encode, decode, find_changes};
};

const DifferenceKernels* difference_kernels(uint32_t width) {
  if (width == 1) return &Simd<int8_t>::kKernels;
  return width == 2 ? &Simd<int16_t>::kKernels : &Simd<int32_t>::kKernels;
}

#endif

}  // namespace
}  // namespace tidemill::codec::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tidemill::codec {
namespace {

HWY_EXPORT(difference_kernels);

}  // namespace

const DifferenceKernels& best_difference_kernels(uint32_t width) {
  return *HWY_DYNAMIC_DISPATCH(difference_kernels)(width);
}

}  // namespace tidemill::codec
#endif

// Compiled once for each Highway target, and chosen at run time. Every word is widened to a 32-bit lane.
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

HWY_INLINE V32 splat(int32_t value) {
  return hn::Set(D32(), value);
}

// A lane whose count is outside 0 to 31 gets an unspecified value.
HWY_INLINE V32 shift_down(V32 v, V32 counts) {
  return hn::BitCast(D32(), hn::BitCast(Unsigned32(), v) >> hn::BitCast(Unsigned32(), counts));
}

// As push and pull do for 16-bit words: the chosen lanes go to just before `end`, or come from `next`.
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3

HWY_INLINE void push_raw(V32 words, hn::Mask<D32> chosen, uint32_t*& end) {
  const auto count = static_cast<uint32_t>(hn::CountTrue(D32(), chosen));
  end -= count;
  _mm512_mask_storeu_epi32(end, static_cast<__mmask16>(_bzhi_u32(0xFFFF, count)),
                           _mm512_mask_compress_epi32(words.raw, chosen.raw, words.raw));
}

HWY_INLINE V32 pull_raw(hn::Mask<D32> chosen, const std::byte*& next) {
  const V32 words = load_bytes(D32(), next);
  next += 4 * hn::CountTrue(D32(), chosen);
  return V32{_mm512_mask_expand_epi32(words.raw, chosen.raw, words.raw)};
}

#else

// kShuffles moves 16-bit words, so it also says which lane goes where.
constexpr auto lane_orders(const Shuffles::Table& shuffles) {
  std::array<std::array<uint8_t, kPerVector>, 1 << kPerVector> orders{};
  for (size_t set = 0; set < orders.size(); ++set) {
    for (size_t lane = 0; lane < kPerVector; ++lane) orders[set][lane] = shuffles[set][lane] % 256 / 2;
  }
  return orders;
}
alignas(64) constexpr auto kGatherOrders = lane_orders(kShuffles.gather);
alignas(64) constexpr auto kSpreadOrders = lane_orders(kShuffles.spread);

HWY_INLINE V32 reorder(V32 v, const uint8_t* order) {
  const V32 lanes = hn::PromoteTo(D32(), hn::LoadU(hn::Rebind<uint8_t, D32>(), order));
  return hn::TableLookupLanes(v, hn::IndicesFromVec(D32(), lanes));
}

HWY_INLINE void push_raw(V32 words, hn::Mask<D32> chosen, uint32_t*& end) {
  const uint32_t set = bits_of(D32(), chosen);
  store_bytes(reorder(words, kGatherOrders[set].data()), end - kPerVector);
  end -= hwy::PopCount(set);
}

HWY_INLINE V32 pull_raw(hn::Mask<D32> chosen, const std::byte*& next) {
  const uint32_t set = bits_of(D32(), chosen);
  const V32 words = reorder(load_bytes(D32(), next), kSpreadOrders[set].data());
  next += 4 * hwy::PopCount(set);
  return words;
}

#endif

// LaneStates::spare, as the bits and their number.
struct Spares {
  explicit Spares(const LaneStates& lanes) {
    for (size_t lane = 0; lane < kLanes; ++lane) {
      held[lane] = std::bit_width(lanes.spare[lane]) - 1;
      bits[lane] = lanes.spare[lane] - (1U << held[lane]);
    }
  }
  void save(LaneStates& lanes) const {
    for (size_t lane = 0; lane < kLanes; ++lane) lanes.spare[lane] = bits[lane] | 1U << held[lane];
  }

  HWY_ALIGN uint32_t bits[kLanes];
  HWY_ALIGN uint32_t held[kLanes];
};

// SeriesHeader::context, times 2^scale.
class Contexts {
 public:
  Contexts(SeriesHeader header, int scale)
      : shift_(splat(header.shift)),
        mask_(splat((1 << header.bits) - 1)),
        lowest_(splat(header.lowest)),
        last_(hn::OddEven(splat(header.contexts - 1), splat(header.paired == 1 ? 0 : header.contexts - 1))),
        scale_(splat(scale)) {}

  HWY_INLINE V32 operator()(V32 base) const {
    return hn::Clamp((shift_down(base, shift_) & mask_) - lowest_, hn::Zero(D32()), last_) << scale_;
  }

 private:
  V32 shift_;
  V32 mask_;
  V32 lowest_;
  V32 last_;
  V32 scale_;
};

HWY_INLINE V32 symbols_of(V32 difference) {
  const V32 sign = hn::ShiftRight<31>(difference);
  const V32 magnitude = difference ^ sign;
  // With the second bit cleared, no rounding carries into the float's exponent.
  const V32 leading = hn::AndNot(hn::ShiftRight<1>(magnitude), magnitude) | splat(2);
  const V32 as_float = hn::BitCast(D32(), hn::ConvertTo(hn::RebindToFloat<D32>(), leading));
  const V32 raw_bits = hn::ShiftRight<23>(as_float) - splat(128);
  const V32 key = raw_bits + raw_bits + shift_down(magnitude, raw_bits);
  return key + key - sign;
}

template <int kShift>
HWY_INLINE V32 slots_in(V32 entries) {
  return hn::ShiftRight<kShift>(entries) & splat(kSlots - 1);
}

template <typename Word>
struct Simd {
  using Narrow = hn::Rebind<Word, D32>;
  static constexpr size_t kGroupBytes = kLanes * sizeof(Word);
  static constexpr size_t kVectorBytes = kPerVector * sizeof(Word);
  static constexpr size_t kAhead = 2048;

  static HWY_INLINE V32 widen(hn::Vec<Narrow> words) {
    if constexpr (sizeof(Word) == 4) {
      return words;
    } else {
      return hn::PromoteTo(D32(), words);
    }
  }

  static HWY_INLINE void store_words(V32 words, std::byte* to) {
    if constexpr (sizeof(Word) == 4) {
      store_bytes(words, to);
    } else {
      store_bytes(hn::TruncateTo(hn::RebindToUnsigned<Narrow>(), hn::BitCast(Unsigned32(), words)), to);
    }
  }

  static HWY_INLINE V32 difference(const std::byte* values, const std::byte* base) {
    return widen(load_bytes(Narrow(), values) - load_bytes(Narrow(), base));
  }

  static HWY_INLINE V32 bins_of(const std::byte* values, const std::byte* base, const Contexts& contexts) {
    return contexts(widen(load_bytes(Narrow(), base))) + symbols_of(difference(values, base));
  }

  static HWY_INLINE void prefetch_group(const std::byte* group, ptrdiff_t distance) {
    for (size_t line = 0; line < kGroupBytes; line += 64) {
      __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(group) + distance + line));
    }
  }

  static void classify(const std::byte* values, const std::byte* base, size_t groups, SeriesHeader header,
                       uint16_t* bins) {
    const Contexts contexts(header, std::countr_zero(kContextBins));
    for (size_t i = 0; i < groups * kLanes; i += kPerVector) {
      const V32 found = bins_of(values + i * sizeof(Word), base + i * sizeof(Word), contexts);
      hn::StoreU(hn::DemoteTo(Words(), found), Words(), bins + i);
    }
  }

  static HWY_INLINE void write_raw(V32 difference, V32 count, Spares& spares, size_t lane, uint32_t*& end) {
    const V32 bits = load_bytes(D32(), spares.bits + lane);
    const V32 held = load_bytes(D32(), spares.held + lane);
    const V32 raw = hn::AndNot(splat(-1) << count, difference);
    const V32 over = (held + count) & splat(31);
    const auto full = held > over;
    push_raw(bits << (count - over) | shift_down(raw, over), full, end);
    store_bytes(hn::AndNot(splat(-1) << over, bits << count | raw), spares.bits + lane);
    store_bytes(over, spares.held + lane);
  }

  static void encode(const std::byte* values, const std::byte* base, size_t groups, SeriesHeader header,
                     const uint32_t* table, SeriesWriter& writer) {
    constexpr size_t kBlockGroups = 16;
    HWY_ALIGN uint16_t bins[kBlockGroups * kLanes];
    Spares spares(writer.lanes);
    uint16_t* coded = writer.coded;
    uint32_t* raw = writer.raw;
    V32 states[kVectors];
    for (size_t i = 0; i < kVectors; ++i) states[i] = load_bytes(D32(), &writer.lanes.ans[i * kPerVector]);
    while (groups > 0) {
      const size_t count = std::min(groups, kBlockGroups);
      groups -= count;
      classify(values + groups * kGroupBytes, base + groups * kGroupBytes, count, header, bins);
      for (size_t group = count; group-- > 0;) {
        const size_t at = (groups + group) * kGroupBytes;
        prefetch_group(values + at, -2 * ptrdiff_t{kAhead});
        prefetch_group(base + at, -2 * ptrdiff_t{kAhead});
#pragma GCC unroll 8
        for (size_t back = 1; back <= kVectors; ++back) {
          const size_t i = kVectors - back;
          const V32 entries = look_up_symbols(table, bins + group * kLanes + i * kPerVector, false);
          const V32 starts =
              hn::ShiftRight<SymbolEntry::kStartShift - 16>(entries) & splat((kSlots - 1) << 16);
          states[i] = encode_step(states[i], starts | slots_in<SymbolEntry::kFrequencyShift>(entries), coded);
          write_raw(difference(values + at + i * kVectorBytes, base + at + i * kVectorBytes),
                    entries & splat(31), spares, i * kPerVector, raw);
        }
      }
    }
    for (size_t i = 0; i < kVectors; ++i) store_bytes(states[i], &writer.lanes.ans[i * kPerVector]);
    spares.save(writer.lanes);
    writer.coded = coded;
    writer.raw = raw;
  }

  static HWY_INLINE V32 read_raw(V32 count, Spares& spares, size_t lane, const std::byte*& next) {
    const V32 bits = load_bytes(D32(), spares.bits + lane);
    const V32 held = load_bytes(D32(), spares.held + lane);
    const auto lacking = count > held;
    const V32 words = pull_raw(lacking, next);
    store_bytes(hn::IfThenElse(lacking, shift_down(words, count - held), shift_down(bits, count)),
                spares.bits + lane);
    store_bytes((held - count) & splat(31), spares.held + lane);
    return hn::AndNot(splat(-1) << count, bits | words << held);
  }

  static bool decode(std::byte* values, const std::byte* base, size_t groups, SeriesHeader header,
                     const uint32_t* table, SeriesReader& reader) {
    const Contexts contexts(header, kSlotBits);
    const V32 coarseness = splat(header.coarseness);
    Spares spares(reader.lanes);
    const std::byte* coded = reader.coded;
    const std::byte* raw = reader.raw;
    HWY_ALIGN uint32_t states[kLanes];
    HWY_ALIGN uint32_t units[kLanes];
    std::ranges::copy(reader.lanes.ans, states);
    for (size_t at = 0; at < groups * kGroupBytes; at += kGroupBytes) {
      prefetch_group(base + at, kAhead);
      prefetch_group(values + at, kAhead);
#pragma GCC unroll 8
      for (size_t i = 0; i < kVectors; ++i) {
        const V32 slots = load_bytes(D32(), states + i * kPerVector) & splat(kSlots - 1);
        const V32 context = contexts(widen(load_bytes(Narrow(), base + at + i * kVectorBytes)));
        store_bytes(shift_down(context | slots, coarseness), units + i * kPerVector);
      }
      // Otherwise the compiler takes each index out of its register, which is slower than a load.
      asm volatile("" : : "r"(units) : "memory");
      V32 entries[kVectors];
#pragma GCC unroll 8
      for (size_t i = 0; i < kVectors; ++i) {
        entries[i] = look_up(table, units + i * kPerVector);
        V32 state = load_bytes(D32(), states + i * kPerVector);
        state = hn::ShiftRight<kSlotBits>(state) * slots_in<SymbolEntry::kFrequencyShift>(entries[i]) +
                ((state - hn::ShiftRight<SymbolEntry::kStartShift>(entries[i])) & splat(kSlots - 1));
        store_bytes(pull(state, state < splat(kLowestState), coded), states + i * kPerVector);
      }
#pragma GCC unroll 8
      for (size_t i = 0; i < kVectors; ++i) {
        const V32 count = entries[i] & splat(31);
        const V32 top = hn::ShiftRight<SymbolEntry::kTopShift>(entries[i]) << count;
        const V32 from = widen(load_bytes(Narrow(), base + at + i * kVectorBytes));
        store_words(from + top + read_raw(count, spares, i * kPerVector, raw),
                    values + at + i * kVectorBytes);
      }
      if (coded > reader.coded_end || raw > reader.raw_end) return false;
    }
    std::ranges::copy(states, reader.lanes.ans.begin());
    spares.save(reader.lanes);
    reader.coded = coded;
    reader.raw = raw;
    return true;
  }

  static size_t find_changes(const std::byte* values, const std::byte* base, size_t count,
                             uint32_t* positions) {
    const hn::CappedTag<Word, kLanes> d;
    size_t found = 0;
    size_t first = 0;
    for (; first + kLanes <= count; first += kLanes) {
      prefetch_group(values + first * sizeof(Word), kAhead);
      prefetch_group(base + first * sizeof(Word), kAhead);
      uint32_t same = 0;
      for (size_t i = 0; i < kLanes; i += hn::MaxLanes(d)) {
        const size_t at = (first + i) * sizeof(Word);
        same |= bits_of(d, load_bytes(d, values + at) == load_bytes(d, base + at)) << i;
      }
      for (uint32_t rest = ~same; rest != 0; rest &= rest - 1)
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

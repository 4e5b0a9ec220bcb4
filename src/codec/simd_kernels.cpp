// Compiled once for each Highway target, and chosen at run time.
#include <algorithm>
#include <array>

#include "base/fail.h"
#include "base/simd_targets.h"
#include "codec/kernels.h"
#include "codec/model.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "codec/simd_kernels.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "codec/simd_digest-inl.h"
#include "codec/simd_rans-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tidemill::codec::HWY_NAMESPACE {

#if HWY_TARGET == HWY_SCALAR || HWY_TARGET == HWY_EMU128

const Kernels* kernels() {
  return &scalar_kernels();
}

#else

using D16 = hn::ScalableTag<uint16_t>;
using V16 = hn::Vec<D16>;
using Signed16 = hn::ScalableTag<int16_t>;
constexpr size_t kStep = hn::MaxLanes(D16());

// The even or the odd limbs of two vectors.
HWY_INLINE V16 alternate(V16 low, V16 high, bool odd) {
  return odd ? hn::ConcatOdd(D16(), high, low) : hn::ConcatEven(D16(), high, low);
}

void split(const std::byte* values, size_t count, uint32_t width, uint32_t limb, std::byte* limbs) {
  if (width == 2) {
    std::memcpy(limbs, values, 2 * count);
    return;
  }
  const size_t whole = count - count % kStep;
  const auto pair = [&](const std::byte* from) HWY_ATTR {
    return alternate(load_bytes(D16(), from), load_bytes(D16(), from + 2 * kStep), limb % 2 == 1);
  };
  for (size_t i = 0; i < whole; i += kStep) {
    const std::byte* from = values + i * width;
    if (width == 4) {
      store_bytes(pair(from), limbs + 2 * i);
    } else if (width == 8) {
      store_bytes(alternate(pair(from), pair(from + 4 * kStep), limb >= 2), limbs + 2 * i);
    } else {
      store_bytes(hn::PromoteTo(D16(), load_bytes(hn::Rebind<uint8_t, D16>(), from)), limbs + 2 * i);
    }
  }
  scalar_kernels().split(values + whole * width, count - whole, width, limb, limbs + 2 * whole);
}

void join(const std::byte* const* limbs, size_t count, uint32_t width, std::byte* values) {
  if (width == 2) {
    std::memcpy(values, limbs[0], 2 * count);
    return;
  }
  const hn::Rebind<uint16_t, D64> quarter;
  std::array<const std::byte*, 4> from{};
  std::copy_n(limbs, (width + 1) / 2, from.begin());
  size_t i = 0;
  if (width == 4) {
    for (; i + kStep <= count; i += kStep) {
      HWY_ALIGN uint16_t both[2 * kStep];
      hn::StoreInterleaved2(load_bytes(D16(), from[0] + 2 * i), load_bytes(D16(), from[1] + 2 * i), D16(),
                            both);
      store_bytes(hn::Load(D16(), both), values + 4 * i);
      store_bytes(hn::Load(D16(), both + kStep), values + 4 * i + 2 * kStep);
    }
  } else if (width == 8) {
    for (; i + kStep / 4 <= count; i += kStep / 4) {
      V64 value = hn::Zero(D64());
      for (size_t limb = 4; limb-- > 0;) {
        const auto part = hn::PromoteTo(hn::Rebind<uint32_t, D64>(), load_bytes(quarter, from[limb] + 2 * i));
        value = hn::ShiftLeft<16>(value) | hn::PromoteTo(D64(), part);
      }
      store_bytes(value, values + 8 * i);
    }
  } else {
    for (; i + kStep <= count; i += kStep) {
      store_bytes(hn::TruncateTo(hn::Rebind<uint8_t, D16>(), load_bytes(D16(), from[0] + 2 * i)), values + i);
    }
  }
  for (size_t limb = 0; limb < (width + 1) / 2; ++limb) from[limb] += 2 * i;
  scalar_kernels().join(from.data(), count - i, width, values + i * width);
}

// Calls body(count, bits) with a vector for each bit of `mask`. The usual counts, five low bits with or
// without a sign, are passed as constants so that their loops unroll.
template <typename Body>
HWY_INLINE void with_planes(uint32_t mask, const Body& body) {
  V16 bits[16];
  size_t count = 0;
  for (uint32_t rest = mask; rest != 0; rest &= rest - 1) bits[count++] = hn::Set(D16(), rest & -rest);
  if (count == 5) return body(std::integral_constant<size_t, 5>(), bits);
  if (count == 6) return body(std::integral_constant<size_t, 6>(), bits);
  body(count, bits);
}

void pack(const uint16_t* limbs, size_t groups, uint32_t mask, std::byte* planes) {
#if HWY_TARGET == HWY_AVX2
  return avx2::pack(limbs, groups, mask, planes);
#endif
  with_planes(mask, [=](auto count, const V16* bits) HWY_ATTR {
    for (size_t group = 0; group < groups; ++group) {
      for (size_t i = 0; i < kLanes; i += kStep) {
        const V16 values = hn::LoadU(D16(), limbs + group * kLanes + i);
        for (size_t plane = 0; plane < count; ++plane) {
          const uint32_t set = bits_of(D16(), hn::TestBit(values, bits[plane]));
          std::memcpy(planes + 4 * (group * count + plane) + i / 8, &set, kStep / 8);
        }
      }
    }
  });
}

// `bit` in the lanes from `first` whose bit in the plane is set.
HWY_INLINE V16 spread_plane(const std::byte* plane, size_t first, V16 bit) {
  const D16 d;
  if constexpr (kStep == kLanes) {
    // Highway may read 8 bytes of a mask's bits.
    std::array<uint8_t, 8> set{};
    std::memcpy(set.data(), plane, 4);
    return hn::IfThenElseZero(hn::LoadMaskBits(d, set.data()), bit);
  } else {
    static constexpr std::array<uint16_t, 32> kLaneBits{1,   2,   4,    8,    16,   32,   64,    128,
                                                        256, 512, 1024, 2048, 4096, 8192, 16384, 32768};
    const V16 set = hn::Set(d, load<uint16_t>(plane + first / 16 * 2));
    return hn::IfThenElseZero(hn::TestBit(set, hn::LoadU(d, &kLaneBits[first % 16])), bit);
  }
}

void unpack(const std::byte* planes, size_t groups, uint32_t mask, uint16_t* limbs) {
#if HWY_TARGET == HWY_AVX2
  if (avx2::unpacks(mask)) return avx2::unpack(planes, groups, mask, limbs);
#endif
  with_planes(mask, [=](auto count, const V16* bits) HWY_ATTR {
    for (size_t group = 0; group < groups; ++group) {
      for (size_t i = 0; i < kLanes; i += kStep) {
        V16 values = hn::Zero(D16());
        for (size_t plane = 0; plane < count; ++plane) {
          values = values | spread_plane(planes + 4 * (group * count + plane), i, bits[plane]);
        }
        hn::StoreU(values, D16(), limbs + group * kLanes + i);
      }
    }
  });
}

HWY_INLINE V16 load_keys(const uint16_t* heads, AnsHeader header) {
  return hn::ShiftRightSame(hn::LoadU(D16(), heads), header.shift) & hn::Set(D16(), header.key_mask());
}

HWY_INLINE V16 predict(uint16_t base, const int16_t* col_terms, size_t i) {
  return col_terms ? hn::Set(D16(), base) + load_bytes(D16(), col_terms + i) : hn::Set(D16(), base);
}

// The sums of neighbouring lanes, in twice the width.
HWY_INLINE V32 widen(V16 v) {
  const hn::RebindToUnsigned<D32> d;
  return hn::BitCast(D32(), (hn::BitCast(d, v) & hn::Set(d, 0xFFFF)) + hn::ShiftRight<16>(hn::BitCast(d, v)));
}

HWY_INLINE uint32_t sum_of_lanes(V32 v) {
  return hn::GetLane(hn::SumOfLanes(D32(), v));
}

KeySum sum_keys(const uint16_t* heads, size_t count, AnsHeader header) {
  V32 sums = hn::Zero(D32());
  // Only tiles of two rows or more have row terms, so a lane sees at most 2^16 values; one is left to the
  // tail.
  V16 nonzero = hn::Zero(D16());
  const size_t whole = std::min<size_t>(count / kStep, 0xFFFF) * kStep;
  for (size_t i = 0; i < whole; i += kStep) {
    const V16 keys = load_keys(heads + i, header);
    sums = sums + widen(keys);
    nonzero = nonzero + hn::Min(keys, hn::Set(D16(), 1));
  }
  const KeySum tail = scalar_kernels().sum_keys(heads + whole, count - whole, header);
  return {tail.sum + sum_of_lanes(sums), tail.nonzero + sum_of_lanes(widen(nonzero))};
}

void add_deviations(const uint16_t* heads, size_t count, AnsHeader header, uint16_t mean, int16_t* sums) {
  const Signed16 d;
  for (size_t i = 0; i < count; i += kStep) {
    const auto keys = hn::BitCast(d, load_keys(heads + i, header));
    const auto distance =
        hn::Clamp(keys - hn::Set(d, mean), hn::Set(d, -kMaxDeviation), hn::Set(d, kMaxDeviation));
    hn::StoreU(hn::LoadU(d, sums + i) + hn::IfThenZeroElse(keys == hn::Zero(d), distance), d, sums + i);
  }
}

void to_symbols(const uint16_t* heads, size_t count, AnsHeader header, uint16_t base,
                const int16_t* col_terms, uint16_t* symbols) {
  const D16 d;
  for (size_t i = 0; i < count; i += kStep) {
    const V16 keys = load_keys(heads + i, header);
    const V16 symbol = hn::Min(keys - predict(base, col_terms, i), hn::Set(d, header.window)) + hn::Set(d, 1);
    hn::StoreU(hn::IfThenZeroElse(keys == hn::Zero(d), symbol), d, symbols + i);
  }
}

// The keys, in their place in the heads. `below` is one less than the prediction.
HWY_INLINE V16 place_keys(V16 symbols, V16 below, AnsHeader header) {
  const D16 d;
  const auto predicted = hn::RebindMask(d, hn::BitCast(Signed16(), symbols) > hn::Zero(Signed16()));
  const V16 keys = symbols + hn::IfThenElseZero(predicted, below);
  return hn::ShiftLeftSame(keys & hn::Set(d, header.key_mask()), header.shift);
}

void to_heads(const uint16_t* symbols, size_t count, AnsHeader header, uint16_t base,
              const int16_t* col_terms, uint16_t* heads) {
  const D16 d;
  const auto keys = [&](size_t i) HWY_ATTR {
    return place_keys(hn::LoadU(d, symbols + i), predict(base - 1, col_terms, i), header);
  };
  size_t i = 0;
  for (; i + kStep <= count; i += kStep) hn::StoreU(keys(i) | hn::LoadU(d, heads + i), d, heads + i);
  // The heads after these belong to the next row.
  hn::StoreU(hn::IfThenElseZero(hn::FirstN(d, count - i), keys(i)) | hn::LoadU(d, heads + i), d, heads + i);
}

template <size_t Width>
Scan scan_as(const std::byte* values, size_t count, uint64_t first_word, size_t ahead, AnsHeader header,
             uint16_t* heads, std::byte* low) {
  const D16 d;
  TermSums terms;
  terms.seek(first_word);
  V16 used = hn::Zero(d);
  const auto read = [&](const std::byte* from) HWY_ATTR {
    const V16 limbs = load_bytes(d, from);
    terms.add(limbs);
    used = used | limbs;
    return limbs;
  };
  V32 sums = hn::Zero(D32());
  V32 nonzero = hn::Zero(D32());
  const size_t whole = count - count % kStep;
  for (size_t i = 0; i < whole;) {
    // No more keys than sum within 16 bits.
    const size_t stop = std::min(whole, i + (kStep << (16 - header.bits)));
    V16 narrow_sums = hn::Zero(d);
    V16 narrow_nonzero = hn::Zero(d);
    for (; i < stop; i += kStep) {
      prefetch(values + i * Width, ahead);
      V16 head = read(values + i * Width);
      if constexpr (Width == 4) {
        if constexpr (sizeof(V16) == 64) prefetch(values + i * Width, ahead + 64);
        const V16 second = read(values + i * Width + sizeof(V16));
        store_bytes(alternate(head, second, false), low + 2 * i);
        head = alternate(head, second, true);
      }
      hn::StoreU(head, d, heads + i);
      const V16 keys = hn::ShiftRightSame(head, header.shift) & hn::Set(d, header.key_mask());
      narrow_sums = narrow_sums + keys;
      narrow_nonzero = narrow_nonzero + hn::Min(keys, hn::Set(d, 1));
    }
    sums = sums + widen(narrow_sums);
    nonzero = nonzero + widen(narrow_nonzero);
  }
  const Scan body{
      terms.total(), or_of_lanes(hn::BitCast(D64(), used)), {sum_of_lanes(sums), sum_of_lanes(nonzero)}};
  if (whole == count) return body;
  const Scan tail =
      scalar_kernels().scan(values + whole * Width, count - whole, first_word + whole * Width / 8, ahead,
                            header, heads + whole, Width == 4 ? low + 2 * whole : nullptr);
  return {body.terms + tail.terms,
          body.used | tail.used,
          {body.keys.sum + tail.keys.sum, body.keys.nonzero + tail.keys.nonzero}};
}

Scan scan(const std::byte* values, size_t count, uint64_t first_word, size_t ahead, AnsHeader header,
          uint16_t* heads, std::byte* low) {
  return (low ? scan_as<4> : scan_as<2>)(values, count, first_word, ahead, header, heads, low);
}

template <size_t Width>
uint64_t assemble_as(std::span<const Run> runs, AnsHeader header, const uint16_t* symbols,
                     const uint16_t* plain, const std::byte* low) {
  const D16 d;
  TermSums terms;
  uint64_t tails = 0;
  for (const Run run : runs) {
    const auto write = [&](V16 limbs, size_t offset) HWY_ATTR {
      store_bytes(limbs, run.values + offset);
      terms.add(limbs);
    };
    terms.seek(run.first_word);
    const size_t whole = run.count - run.count % kStep;
    for (size_t i = 0; i < whole; i += kStep) {
      const V16 head =
          place_keys(hn::LoadU(d, symbols + i), predict(run.base - 1, run.col_terms, i), header) |
          hn::LoadU(d, plain + i);
      if constexpr (Width == 4) {
        prefetch_later(low + 2 * i, 2 * kBlock);
        HWY_ALIGN uint16_t both[2 * kStep];
        hn::StoreInterleaved2(load_bytes(d, low + 2 * i), head, d, both);
        write(hn::Load(d, both), 4 * i);
        write(hn::Load(d, both + kStep), 4 * i + sizeof(V16));
      } else {
        write(head, 2 * i);
      }
    }
    if (HWY_UNLIKELY(whole < run.count)) {
      const Run tail{run.values + whole * Width, run.first_word + whole * Width / 8,
                     run.col_terms ? run.col_terms + whole : nullptr,
                     static_cast<uint32_t>(run.count - whole), run.base};
      tails += scalar_kernels().assemble({&tail, 1}, header, symbols + whole, plain + whole,
                                         Width == 4 ? low + 2 * whole : nullptr);
    }
    symbols += run.count;
    plain += run.count;
    if constexpr (Width == 4) low += 2 * run.count;
  }
  return terms.total() + tails;
}

uint64_t assemble(std::span<const Run> runs, AnsHeader header, const uint16_t* symbols, const uint16_t* plain,
                  const std::byte* low) {
  return (low ? assemble_as<4> : assemble_as<2>)(runs, header, symbols, plain, low);
}

const Kernels* kernels() {
  static constexpr Kernels kKernels{digest,   scan,   assemble,          split,          join,
                                    pack,     unpack, sum_keys,          add_deviations, to_symbols,
                                    to_heads, encode, make_decode_table, decode};
  return &kKernels;
}

#endif

}  // namespace tidemill::codec::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tidemill::codec {
namespace {

HWY_EXPORT(kernels);

std::string name_of(int64_t target) {
  return target == HWY_SCALAR || target == HWY_EMU128 ? "scalar" : hwy::TargetName(target);
}

}  // namespace

const Kernels& best_kernels() {
  return *HWY_DYNAMIC_DISPATCH(kernels)();
}

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const int64_t target : hwy::SupportedAndGeneratedTargets()) names.push_back(name_of(target));
  return names;
}

void use_instruction_set(std::string_view name) {
  hwy::SetSupportedTargetsForTest(0);
  if (name.empty()) return;
  for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
    if (name_of(target) == name) return hwy::SetSupportedTargetsForTest(target);
  }
  fail("this machine or build lacks the instruction set {}", name);
}

}  // namespace tidemill::codec
#endif

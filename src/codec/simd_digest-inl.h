// The checksum for one Highway target: as a pass of its own, and as a step that other loops take.
#if defined(TIDEMILL_CODEC_SIMD_DIGEST_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TIDEMILL_CODEC_SIMD_DIGEST_INL_H
#undef TIDEMILL_CODEC_SIMD_DIGEST_INL_H
#else
#define TIDEMILL_CODEC_SIMD_DIGEST_INL_H
#endif

#include <hwy/highway.h>

#include <array>

#include "codec/kernels.h"
#include "codec/simd_rans-inl.h"

#if HWY_TARGET != HWY_SCALAR && HWY_TARGET != HWY_EMU128
HWY_BEFORE_NAMESPACE();
namespace tidemill::codec::HWY_NAMESPACE {

using D64 = hn::ScalableTag<uint64_t>;
using V64 = hn::Vec<D64>;

// Sums a checksum's terms, for one vector of words after another.
class TermSums {
 public:
  static constexpr size_t kWords = hn::MaxLanes(D64());

  HWY_INLINE TermSums() : keys_(hn::Zero(D64())), sums_(hn::Zero(D64())) {}

  // The next vector starts at this word.
  HWY_INLINE void seek(uint64_t word) {
    static constexpr auto kFirstKeys = [] {
      std::array<uint64_t, kWords> keys{};
      for (size_t i = 0; i < kWords; ++i) keys[i] = (i + 1) * kChecksumStep;
      return keys;
    }();
    keys_ = hn::LoadU(D64(), kFirstKeys.data()) + hn::Set(D64(), word * kChecksumStep);
  }

  template <typename V>
  HWY_INLINE void add(V words) {
    const auto first = swap_halves(round(hn::BitCast(D64(), words) ^ keys_, kMixFirst));
    sums_ = sums_ + round(swap_halves(round(first, kMixSecond)), kMixThird);
    keys_ = keys_ + hn::Set(D64(), kWords * kChecksumStep);
  }

  HWY_INLINE uint64_t total() const { return hn::GetLane(hn::SumOfLanes(D64(), sums_)); }

 private:
  using Halves = hn::ScalableTag<uint32_t>;

  static HWY_INLINE V64 round(V64 x, uint32_t factor) {
    return x ^ hn::MulEven(hn::BitCast(Halves(), x), hn::Set(Halves(), factor));
  }
  static HWY_INLINE V64 swap_halves(V64 x) {
    return hn::BitCast(D64(), hn::Shuffle2301(hn::BitCast(Halves(), x)));
  }

  V64 keys_;
  V64 sums_;
};

HWY_INLINE uint64_t or_of_lanes(V64 v) {
  std::array<uint64_t, TermSums::kWords> lanes{};
  hn::StoreU(v, D64(), lanes.data());
  uint64_t all = 0;
  for (const uint64_t lane : lanes) all |= lane;
  return all;
}

inline Digest digest(Rows rows) {
  Digest result{mix(rows.row_bytes * rows.count), 0};
  if (rows.stride == rows.row_bytes && rows.row_bytes % 8 == 0)
    rows = {rows.data, rows.row_bytes * rows.count};

  const size_t ahead = rows.prefetch_distance();
  TermSums terms;
  V64 used = hn::Zero(D64());
  for (size_t row = 0; row < rows.count; ++row) {
    const std::byte* data = rows.data + row * rows.stride;
    const uint64_t first = row * ceil_div(rows.row_bytes, 8);
    terms.seek(first);
    size_t at = 0;
    for (; at + sizeof(V64) <= rows.row_bytes; at += sizeof(V64)) {
      prefetch(data + at, ahead);
      const V64 words = load_bytes(D64(), data + at);
      used = used | words;
      terms.add(words);
    }
    for (; at < rows.row_bytes; at += 8) {
      const uint64_t word = load_word(data + at, rows.row_bytes - at);
      result.checksum += checksum_term(word, first + at / 8);
      result.used |= word;
    }
  }
  return {result.checksum + terms.total(), result.used | or_of_lanes(used)};
}

}  // namespace tidemill::codec::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif
#endif

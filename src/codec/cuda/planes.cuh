// The plain bits of a run's values, to and from the chunk's planes. The whole warp makes each call.
//
// A lane puts one limb of two neighbouring groups in one word, a *pair*. An exchange among the lanes turns
// the warp's pairs into the words of those groups' planes, and the same exchange turns them back.
#pragma once

#include "codec/cuda/side_data.cuh"

namespace tidemill::codec::cuda {

__device__ inline uint32_t rotate_left(uint32_t bits, uint32_t distance) {
  return __funnelshift_l(bits, bits, distance);
}

// Bit b of lane l becomes bit l of lane b.
__device__ inline uint32_t transpose(uint32_t bits) {
  bits = __byte_perm(bits, __shfl_xor_sync(kAllLanes, bits, 16), (lane() & 16) != 0 ? 0x3276 : 0x5410);
  bits = __byte_perm(bits, __shfl_xor_sync(kAllLanes, bits, 8), (lane() & 8) != 0 ? 0x3715 : 0x6240);
#pragma unroll
  for (uint32_t distance = 4; distance > 0; distance /= 2) {
    const uint32_t kept = rotate_left(0xFFFFFFFF / ((1U << distance) + 1), lane() & distance);
    const uint32_t other = __shfl_xor_sync(kAllLanes, bits, distance);
    const uint32_t moved = rotate_left(other, (lane() & distance) != 0 ? 32 - distance : distance);
    bits = (bits & kept) | (moved & ~kept);
  }
  return bits;
}

// The high half of an even lane changes places with the low half of the next lane.
__device__ inline uint32_t swap_halves(uint32_t pair) {
  return __byte_perm(pair, __shfl_xor_sync(kAllLanes, pair, 1), lane() % 2 != 0 ? 0x3276 : 0x5410);
}

// A lane's share of one limb of a run: its two pairs, or its two words of the planes.
struct Share {
  uint32_t first;
  uint32_t second;
};
static_assert(kRunGroups == 4);

// One limb's planes, as one lane sees them.
class LimbPlanes {
 public:
  LimbPlanes() = default;

  __device__ LimbPlanes(const Model& model, uint32_t limb) : plain_(0x10001 * model.header.plain_in(limb)) {
    // The bit of a pair whose plane this lane holds, and the first of that pair's groups.
    uint32_t bit = lane();
    uint32_t group = 0;
    if (is_whole()) bit = lane() / 2 + lane() % 2 * 16;
    if (folds() && (plain_ >> bit & 1) == 0) {
      bit = (bit - 8) % 32;
      group = 2;
    }
    const uint32_t word = group * __popc(plain_) / 2 + __popc(plain_ & ((1U << bit) - 1));
    offset_ = (plain_ >> bit & 1) != 0 ? model.plane_offsets[limb] + 4 * word : kNowhere;
    end_ = model.plane_offsets[limb + 1];
  }

  // The run starts at `group`. Groups past the tile's last are left out, and load as zeros.
  __device__ void write(Share pairs, std::byte* chunk, uint32_t group) const {
    const auto store = [&](uint32_t offset, uint32_t word) {
      if (offset < end_) *at<uint32_t>(chunk, offset) = word;
    };
    if (!folds()) {
      const Share words = exchange(pairs);
      store(offset(group), words.first);
      store(offset(group + 2), words.second);
    } else if (plain_ != 0) {
      store(offset(group), transpose((pairs.first & plain_) | (rotate_left(pairs.second, 8) & ~plain_)));
    }
  }

  __device__ Share load(std::byte* chunk, uint32_t group) const {
    const auto word = [&](uint32_t offset) { return offset < end_ ? *at<uint32_t>(chunk, offset) : 0; };
    return {word(offset(group)), folds() ? 0 : word(offset(group + 2))};
  }

  __device__ Share to_pairs(Share words) const {
    if (!folds()) return exchange(words);
    const uint32_t both = plain_ != 0 ? transpose(words.first) : 0;
    return {both & plain_, rotate_left(both, 24) & plain_};
  }

 private:
  static constexpr uint32_t kNowhere = 1U << 31;

  __device__ bool is_whole() const { return plain_ == 0xFFFFFFFF; }
  // Whether the second pair, turned by a byte, fits the gaps of the first, so that one transposition serves
  // both. That holds beside any key of 8 bits or more.
  __device__ bool folds() const { return (plain_ & rotate_left(plain_, 8)) == 0; }
  __device__ uint32_t offset(uint32_t group) const { return offset_ + group * 2 * __popc(plain_); }

  __device__ Share exchange(Share share) const {
    if (is_whole()) return {swap_halves(share.first), swap_halves(share.second)};
    return {transpose(share.first), transpose(share.second)};
  }

  // The plain bits of a pair.
  uint32_t plain_;
  // Where this lane's first word of the tile's first run lies in the chunk, and where the planes end.
  uint32_t offset_;
  uint32_t end_;
};

// All the limbs of values of type T.
template <typename T>
class Planes {
 public:
  static constexpr uint32_t kLimbs = (sizeof(T) + 1) / 2;

  struct Words {
    Share limbs[kLimbs];
  };

  __device__ Planes(const Model& model, std::byte* chunk) : model_(model), chunk_(chunk) {
#pragma unroll
    for (uint32_t limb = 0; limb < kLimbs; ++limb) limbs_[limb] = {model, limb};
  }

  __device__ void write(const Held<T> (&values)[kRunGroups], uint32_t group) const {
    const auto pairs = [&](uint32_t limb) {
      const auto half = [&](uint32_t i) { return static_cast<uint32_t>(values[i] >> limb / 2 * 32); };
      const uint32_t selector = limb % 2 != 0 ? 0x7632 : 0x5410;
      return Share{__byte_perm(half(0), half(1), selector), __byte_perm(half(2), half(3), selector)};
    };
    if constexpr (kLimbs <= 2) {
#pragma unroll
      for (uint32_t limb = 0; limb < kLimbs; ++limb) limbs_[limb].write(pairs(limb), chunk_, group);
    } else {
      // The encoder lacks the registers to keep four limbs' places.
#pragma unroll 1
      for (uint32_t limb = 0; limb < kLimbs; ++limb)
        LimbPlanes(model_, limb).write(pairs(limb), chunk_, group);
    }
  }

  // Apart from `spread`, so that the words can be on their way while another run is decoded.
  __device__ Words load(uint32_t group) const {
    Words words;
#pragma unroll
    for (uint32_t limb = 0; limb < kLimbs; ++limb) words.limbs[limb] = limbs_[limb].load(chunk_, group);
    return words;
  }

  // Sets the plain bits of `values`, which start as zeros.
  __device__ void spread(const Words& words, T (&values)[kRunGroups]) const {
#pragma unroll
    for (uint32_t limb = 0; limb < kLimbs; ++limb) {
      const Share pairs = limbs_[limb].to_pairs(words.limbs[limb]);
#pragma unroll
      for (uint32_t i = 0; i < kRunGroups; ++i) {
        const auto bits = static_cast<uint16_t>((i < 2 ? pairs.first : pairs.second) >> i % 2 * 16);
        values[i] |= static_cast<T>(bits) << 16 * limb;
      }
    }
  }

 private:
  const Model& model_;
  std::byte* chunk_;
  LimbPlanes limbs_[kLimbs];
};

}  // namespace tidemill::codec::cuda

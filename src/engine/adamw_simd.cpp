// The kernels of adamw.h, compiled for each Highway target and chosen at run time.
#include <algorithm>

#include "base/simd_targets.h"
#include "engine/adamw.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "engine/adamw_simd.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace tidemill::engine::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;
using Floats = hn::ScalableTag<float>;
using Words = hn::RebindToUnsigned<Floats>;
using Halves = hn::Rebind<uint16_t, Floats>;

HWY_INLINE hn::Vec<Floats> load(const float* values) {
  return hn::LoadU(Floats(), values);
}

HWY_INLINE hn::Vec<Floats> load(const uint16_t* bfloat16) {
  return hn::BitCast(Floats(), hn::ShiftLeft<16>(hn::PromoteTo(Words(), hn::LoadU(Halves(), bfloat16))));
}

HWY_INLINE hn::Vec<Floats> load_master(const float* weight, const uint16_t* /*lower*/, size_t i) {
  return load(weight + i);
}

HWY_INLINE hn::Vec<Floats> load_master(const uint16_t* upper, const uint16_t* lower, size_t i) {
  const hn::RebindToSigned<Floats> integers;
  const auto low = hn::BitCast(hn::RebindToSigned<Halves>(), hn::LoadU(Halves(), lower + i));
  return hn::BitCast(Floats(), hn::Add(hn::BitCast(integers, load(upper + i)), hn::PromoteTo(integers, low)));
}

HWY_INLINE void store_master(hn::Vec<Floats> value, float* weight, uint16_t* /*lower*/, size_t i) {
  hn::StoreU(value, Floats(), weight + i);
}

HWY_INLINE void store_master(hn::Vec<Floats> value, uint16_t* upper, uint16_t* lower, size_t i) {
  const auto bits = hn::BitCast(Words(), value);
  const auto rounded = hn::ShiftRight<16>(hn::Add(bits, hn::Set(Words(), 0x8000)));
  hn::StoreU(hn::TruncateTo(Halves(), rounded), Halves(), upper + i);
  hn::StoreU(hn::TruncateTo(Halves(), bits), Halves(), lower + i);
}

// The arguments are copies, so that the compiler knows that no store changes them.
template <typename Element>
void update(const AdamWStep step, const AdamWSlice slice) {
  const Floats d;
  auto* weights = static_cast<Element*>(slice.weight);
  const auto* gradients = static_cast<const Element*>(slice.gradient);
  for (size_t i = 0; i < slice.count; i += hn::Lanes(d)) {
    const auto gradient = hn::Mul(load(gradients + i), hn::Set(d, step.gradient_scale));
    auto mean = load(slice.exp_avg + i);
    mean = hn::Add(mean, hn::Mul(hn::Sub(gradient, mean), hn::Set(d, step.one_minus_beta1)));
    const auto square = hn::Add(hn::Mul(load(slice.exp_avg_sq + i), hn::Set(d, step.beta2)),
                                hn::Mul(hn::Mul(gradient, gradient), hn::Set(d, step.one_minus_beta2)));
    const auto denominator =
        hn::Add(hn::Mul(hn::Sqrt(square), hn::Set(d, step.inverse_root_bias2)), hn::Set(d, step.eps));
    const auto change = hn::Div(hn::Mul(hn::Set(d, step.step_size), mean), denominator);
    const auto decayed = hn::Mul(load_master(weights, slice.lower, i), hn::Set(d, step.weight_scale));
    hn::StoreU(mean, d, slice.exp_avg + i);
    hn::StoreU(square, d, slice.exp_avg_sq + i);
    store_master(hn::Sub(decayed, change), weights, slice.lower, i);
  }
}

template <typename Element>
double sum_squares(const Element* values, size_t count) {
  // Runs this short lose next to nothing in float32; their sums are added as doubles.
  constexpr size_t kRun = 8 * kElementAlignment;
  const Floats d;
  double sum = 0;
  for (size_t start = 0; start < count; start += kRun) {
    auto even = hn::Zero(d);
    auto odd = hn::Zero(d);
    for (size_t i = start; i < std::min(start + kRun, count); i += 2 * hn::Lanes(d)) {
      const auto first = load(values + i);
      const auto second = load(values + i + hn::Lanes(d));
      even = hn::MulAdd(first, first, even);
      odd = hn::MulAdd(second, second, odd);
    }
    sum += hn::GetLane(hn::SumOfLanes(d, hn::Add(even, odd)));
  }
  return sum;
}

void adamw_kernel(const AdamWStep& step, const AdamWSlice& slice) {
  if (slice.lower != nullptr) {
    update<uint16_t>(step, slice);
  } else {
    update<float>(step, slice);
  }
}

double sum_of_squares_kernel(const void* values, bool bfloat16, size_t count) {
  return bfloat16 ? sum_squares(static_cast<const uint16_t*>(values), count)
                  : sum_squares(static_cast<const float*>(values), count);
}

}  // namespace tidemill::engine::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tidemill::engine {

HWY_EXPORT(adamw_kernel);
HWY_EXPORT(sum_of_squares_kernel);

void adamw(const AdamWStep& step, const AdamWSlice& slice) {
  HWY_DYNAMIC_DISPATCH(adamw_kernel)(step, slice);
}

double sum_of_squares(const void* values, bool bfloat16, size_t count) {
  return HWY_DYNAMIC_DISPATCH(sum_of_squares_kernel)(values, bfloat16, count);
}

}  // namespace tidemill::engine
#endif

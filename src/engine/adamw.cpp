#include "engine/adamw.h"

#include <bit>
#include <cmath>

#include "base/halves.h"

namespace tidemill::engine {
namespace {

float element(const void* values, bool bfloat16, size_t i) {
  if (!bfloat16) return static_cast<const float*>(values)[i];
  return std::bit_cast<float>(uint32_t{static_cast<const uint16_t*>(values)[i]} << 16);
}

}  // namespace

AdamWStep::AdamWStep(const AdamWOptions& options, double lr, uint64_t step, double clip)
    : gradient_scale(clip),
      weight_scale(1 - lr * options.weight_decay),
      one_minus_beta1(1 - options.beta1),
      beta2(options.beta2),
      one_minus_beta2(1 - options.beta2),
      inverse_root_bias2(1 / std::sqrt(1 - std::pow(options.beta2, step))),
      eps(options.eps),
      step_size(lr / (1 - std::pow(options.beta1, step))) {}

void adamw_scalar(const AdamWStep& step, const AdamWSlice& slice) {
  for (size_t i = 0; i < slice.count; ++i) {
    const float gradient = element(slice.gradient, slice.lower != nullptr, i) * step.gradient_scale;
    float& mean = slice.exp_avg[i];
    float& square = slice.exp_avg_sq[i];
    mean = mean + (gradient - mean) * step.one_minus_beta1;
    square = square * step.beta2 + gradient * gradient * step.one_minus_beta2;
    const float change = step.step_size * mean / (std::sqrt(square) * step.inverse_root_bias2 + step.eps);
    if (slice.lower == nullptr) {
      float& weight = static_cast<float*>(slice.weight)[i];
      weight = weight * step.weight_scale - change;
    } else {
      uint16_t* upper = static_cast<uint16_t*>(slice.weight) + i;
      uint32_t bits = 0;
      join_halves(upper, slice.lower + i, 1, &bits);
      bits = std::bit_cast<uint32_t>(std::bit_cast<float>(bits) * step.weight_scale - change);
      split_halves(&bits, 1, upper, slice.lower + i);
    }
  }
}

double sum_of_squares_scalar(const void* values, bool bfloat16, size_t count) {
  double sum = 0;
  for (size_t i = 0; i < count; ++i) sum += element(values, bfloat16, i) * element(values, bfloat16, i);
  return sum;
}

}  // namespace tidemill::engine

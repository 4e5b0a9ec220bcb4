// The host's passes over parameters: the gradient's norm, and AdamW with clipping fused in. Each runs on the
// calling thread, over memory that the caller owns.
#pragma once

#include <cstddef>
#include <cstdint>

namespace tidemill::engine {

// Every count below is a multiple of this, so no kernel has a tail. In bfloat16 it is 256 bytes.
inline constexpr size_t kElementAlignment = 128;

struct AdamWOptions {
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 0;
};

// One step's constants, as torch.optim.AdamW derives them. `step` counts from 1.
struct AdamWStep {
  AdamWStep(const AdamWOptions& options, double lr, uint64_t step, double clip);

  float gradient_scale;
  float weight_scale;
  float one_minus_beta1;
  float beta2;
  float one_minus_beta2;
  float inverse_root_bias2;
  float eps;
  float step_size;
};

// With `lower`, `weight` holds the upper halves (base/halves.h) and `gradient` is bfloat16. Without, both
// are float32.
struct AdamWSlice {
  void* weight;
  uint16_t* lower;
  const void* gradient;
  float* exp_avg;
  float* exp_avg_sq;
  size_t count;
};

void adamw(const AdamWStep& step, const AdamWSlice& slice);
// Defines the result, bit for bit.
void adamw_scalar(const AdamWStep& step, const AdamWSlice& slice);

// Not finite if any value, or its square as a float32, is not.
double sum_of_squares(const void* values, bool bfloat16, size_t count);
// Defines the result, up to the order of the sum.
double sum_of_squares_scalar(const void* values, bool bfloat16, size_t count);

}  // namespace tidemill::engine

#include "plan/training.h"

#include <algorithm>
#include <cmath>

namespace tidemill {
namespace {

constexpr double kFloat = 4;

PlannedBlock largest_layer(const PlannedModel& model) {
  PlannedBlock largest;
  for (const auto& layer : model.layers) {
    largest.parameters = std::max(largest.parameters, layer.parameters);
    largest.trainable = std::max(largest.trainable, layer.trainable);
  }
  return largest;
}

void plan_device(const PlannedModel& model, const Workload& work, const Hardware& hardware,
                 TrainingPlan& plan) {
  const PlannedBlock largest = largest_layer(model);
  const double weights = model.outer.parameters + 2 * largest.parameters;
  const double gradients = model.outer.trainable + 2 * largest.trainable;
  const double fp32_sums = work.element_bytes < kFloat ? model.outer.trainable + largest.trainable : 0;
  plan.slot_bytes = work.element_bytes * (weights + gradients) + kFloat * fp32_sums;
  plan.working_bytes = work.working_bytes;

  const auto layers = static_cast<double>(model.layers.size());
  const double input = work.element_bytes * model.hidden_size * work.tokens;
  const double fixed = plan.slot_bytes + plan.working_bytes;
  double spilled = 0;
  if (hardware.device_bytes) {
    const double excess = fixed + (layers + 1) * input - *hardware.device_bytes;
    spilled = std::clamp(std::ceil(excess / input), 0.0, std::max(layers - 2, 0.0));
  }
  plan.spilled_bytes = spilled * input;
  plan.input_bytes = (layers + 1 - spilled) * input;
  plan.device_bytes = fixed + plan.input_bytes;
  plan.fits_device = !hardware.device_bytes || plan.device_bytes <= *hardware.device_bytes;
}

void plan_host(const PlannedModel& model, const Workload& work, const Hardware& hardware,
               TrainingPlan& plan) {
  plan.state_bytes = kFloat * (plan.parameters + 2 * plan.trainable);
  const double in_flight = model.outer.trainable + 2 * largest_layer(model).trainable;
  plan.gradient_bytes = work.element_bytes * (work.streaming ? in_flight : plan.trainable);
  // Loading and exporting hold one fp32 tensor, at a time when PyTorch's working memory is free.
  const double shared = hardware.device_is_host ? plan.working_bytes : 0;
  plan.runtime_bytes = work.runtime_bytes + std::max(0.0, kFloat * model.largest_tensor - shared);
  plan.host_bytes = plan.state_bytes + plan.gradient_bytes + plan.spilled_bytes + plan.runtime_bytes +
                    (hardware.device_is_host ? plan.device_bytes : 0);
  const double spare = hardware.host_bytes - plan.host_bytes;
  plan.staging_bytes = std::min(work.staging_bytes.value_or(std::max(spare, 0.0) / 2), plan.state_bytes);
  plan.fits_host = plan.staging_bytes <= spare;
}

void plan_time(const PlannedModel& model, const Workload& work, const Hardware& hardware,
               TrainingPlan& plan) {
  const double layer_parameters = plan.parameters - model.outer.parameters;
  const double layer_trainable = plan.trainable - model.outer.trainable;
  // A product costs two operations a parameter and token. Attention's own are left out.
  const double pass_a_token = 2 * layer_parameters * model.active_share / hardware.flops;
  const double pass = pass_a_token * work.tokens;
  const double upload = work.element_bytes * layer_parameters / hardware.link_speed;
  const double spill = plan.spilled_bytes / hardware.link_speed;
  const double update = plan.trainable / hardware.update_speed;
  // Forward has the least compute to hide an upload behind: backward has three passes for the same bytes.
  plan.tokens_to_hide_transfers = std::ceil(upload / pass_a_token);

  const double forward = std::max({pass, upload, spill, work.streaming ? 0 : update});
  const double passes_back = 2 + layer_trainable / layer_parameters;
  const double backward = std::max({passes_back * pass, upload + spill, work.streaming ? update : 0});
  const double loss = 6 * model.vocab_size * model.hidden_size * work.tokens / hardware.flops;
  plan.step_seconds = forward + loss + backward;
}

}  // namespace

TrainingPlan plan_training(const PlannedModel& model, const Workload& work, const Hardware& hardware,
                           SavePath path) {
  TrainingPlan plan;
  plan.parameters = model.outer.parameters;
  plan.trainable = model.outer.trainable;
  for (const auto& layer : model.layers) {
    plan.parameters += layer.parameters;
    plan.trainable += layer.trainable;
  }
  plan_device(model, work, hardware, plan);
  plan_host(model, work, hardware, plan);
  plan_time(model, work, hardware, plan);

  path.staging_bytes = plan.staging_bytes;
  plan.stored_bytes = plan.state_bytes / path.ratio;
  plan.write_seconds = write_seconds(plan.state_bytes, path);
  plan.stall_seconds = lazy_stall_seconds(plan.state_bytes, plan.step_seconds, path);
  return plan;
}

}  // namespace tidemill

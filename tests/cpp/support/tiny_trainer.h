// A model that is small enough to check by hand, trained through the pipeline with poison and random delays.
#pragma once

#include <cmath>
#include <vector>

#include "base/fail.h"
#include "engine/host_access.h"
#include "engine/make_optimizer.h"
#include "engine/pipeline.h"

namespace tidemill::engine {

inline constexpr size_t kWidth = kElementAlignment;
using Vector = std::vector<float>;

// A CPU device on which the caller's stream, like a GPU's, runs behind the caller.
class RunAheadDevice final : public device::Device {
 public:
  explicit RunAheadDevice(uint64_t seed)
      : cpu_(device::open_cpu({.max_jitter_seconds = 3e-5, .seed = seed})) {}

  DeviceIndex index() const override { return kHost; }
  device::Memory allocate(size_t bytes) override { return cpu_->allocate(bytes); }
  uint64_t free_bytes() override { return cpu_->free_bytes(); }
  device::Memory pin(Bytes host) override { return cpu_->pin(host); }
  std::unique_ptr<device::Stream> make_stream() override { return cpu_->make_stream(); }
  std::unique_ptr<device::Stream> caller_stream(uintptr_t /*handle*/) override {
    auto stream = cpu_->make_stream();
    compute_ = stream.get();
    return stream;
  }

  // Runs `kernel` in the compute stream's order, and returns at once.
  void launch(std::function<void()> kernel) { compute_->launch(std::move(kernel)); }

 private:
  std::shared_ptr<device::Device> cpu_;
  device::Stream* compute_ = nullptr;
};

inline float* floats(const DeviceBytes& memory) {
  return reinterpret_cast<float*>(memory.data.get());
}

// The model is x = block 0, then x *= layer, elementwise; the loss is half the sum of squares.
// On many ranks each holds kWidth elements of a block, and all compute the same gradient.
class Trainer final : public Layers {
 public:
  Trainer(size_t layers, const OptimizerOptions& options, uint64_t seed = 0, const StateOptions& state = {},
          size_t ranks = 1)
      : flowing(ranks * kWidth), layers_(layers), device_(std::make_shared<RunAheadDevice>(seed)) {
    optimizer = make_optimizer(std::vector(layers + 1, std::vector<Parameter>{{{kWidth}}}), state, options);
    for (size_t index = 0; index <= layers; ++index) {
      Vector start(kWidth, first_weight(index));
      write_host_tensor(optimizer->blocks()[index]->tensor(0, Plane::kMaster),
                        {start.data(), DType::kFloat32, {kWidth}});
    }
    pipeline =
        std::make_unique<Pipeline>(device_, optimizer, PipelineOptions{.poison = true, .ranks = ranks});
  }

  static float first_weight(size_t block) { return 0.8F + 0.1F * block; }

  StepOutcome step(size_t spilled = 0) {
    return pipeline->step(*this, {0, flowing.size() * 4, spilled, SIZE_MAX, collectives}, 0.01);
  }

  Vector weights() const {
    Vector all;
    Vector values(kWidth);
    for (const auto& block : optimizer->blocks()) {
      read_host_tensor(block->tensor(0, Plane::kMaster), {values.data(), DType::kFloat32, {kWidth}});
      all.push_back(values.back());
    }
    return all;
  }

  bool embed() override {
    each([w = floats(pipeline->weights(0)), x = floats(pipeline->input(0))](size_t i) { x[i] = w[i]; });
    return true;
  }

  void forward(size_t layer) override {
    each([w = floats(pipeline->weights(layer + 1)), x = floats(pipeline->input(layer)),
          y = floats(pipeline->input(layer + 1))](size_t i) { y[i] = x[i] * w[i]; });
  }

  void loss() override {
    each([this, y = floats(pipeline->input(layers_))](size_t i) { flowing[i] = y[i]; });
  }

  void backward(size_t layer) override {
    if (layer == throw_at) fail("interrupted");
    each([this, bad = layer == not_finite_at, w = floats(pipeline->weights(layer + 1)),
          x = floats(pipeline->input(layer)), g = floats(pipeline->gradient(layer + 1))](size_t i) {
      g[i] = bad ? NAN : flowing[i] * x[i];
      flowing[i] *= w[i];
    });
  }

  void embed_backward() override {
    each([this, g = floats(pipeline->gradient(0))](size_t i) { g[i] = flowing[i]; });
  }

  size_t throw_at = SIZE_MAX;
  size_t not_finite_at = SIZE_MAX;
  Collectives* collectives = nullptr;
  Vector flowing;
  std::shared_ptr<Optimizer> optimizer;
  std::unique_ptr<Pipeline> pipeline;

 private:
  void each(const std::function<void(size_t)>& body) {
    device_->launch([body, width = flowing.size()] {
      for (size_t i = 0; i < width; ++i) body(i);
    });
  }

  size_t layers_;
  std::shared_ptr<RunAheadDevice> device_;
};

// The same training with no pipeline.
inline Vector expected_weights(size_t layers, uint64_t steps, size_t ranks = 1) {
  Vector weights;
  for (size_t block = 0; block <= layers; ++block) weights.push_back(Trainer::first_weight(block));
  Vector exp_avg(layers + 1);
  Vector exp_avg_sq(layers + 1);
  for (uint64_t step = 1; step <= steps; ++step) {
    Vector inputs = {1};
    for (const float weight : weights) inputs.push_back(inputs.back() * weight);
    Vector gradient(layers + 1);
    float flowing = inputs.back();
    for (size_t block = layers + 1; block-- > 0; flowing *= weights[block])
      gradient[block] = ranks * (flowing * inputs[block]);
    adamw_scalar(AdamWStep({}, 0.01, step, 1),
                 {weights.data(), nullptr, gradient.data(), exp_avg.data(), exp_avg_sq.data(), layers + 1});
  }
  return weights;
}

inline OptimizerOptions mode(bool streaming) {
  return {{}, std::nullopt, streaming, 1};
}

}  // namespace tidemill::engine

#include "engine/pipeline.h"

#include <gtest/gtest.h>

#include <cmath>
#include <vector>

#include "base/fail.h"
#include "engine/host_access.h"
#include "engine/make_optimizer.h"
#include "support/temp_folder.h"

namespace tidemill::engine {
namespace {

constexpr size_t kWidth = kElementAlignment;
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

float* floats(const DeviceBytes& memory) {
  return reinterpret_cast<float*>(memory.data.get());
}

// The model is x = block 0, then x *= layer, elementwise; the loss is half the sum of squares.
class Trainer final : public Layers {
 public:
  Trainer(size_t layers, const OptimizerOptions& options, uint64_t seed = 0, const StateOptions& state = {})
      : layers_(layers), device_(std::make_shared<RunAheadDevice>(seed)) {
    optimizer = make_optimizer(std::vector(layers + 1, std::vector<Parameter>{{{kWidth}}}), state, options);
    for (size_t index = 0; index <= layers; ++index) {
      Vector start(kWidth, first_weight(index));
      write_host_tensor(optimizer->blocks()[index]->tensor(0, Plane::kMaster),
                        {start.data(), DType::kFloat32, {kWidth}});
    }
    pipeline = std::make_unique<Pipeline>(device_, optimizer, PipelineOptions{.poison = true});
  }

  static float first_weight(size_t block) { return 0.8F + 0.1F * block; }

  StepOutcome step(size_t spilled = 0) { return pipeline->step(*this, {0, kWidth * 4, spilled}, 0.01); }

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
  Vector flowing = Vector(kWidth);
  std::shared_ptr<Optimizer> optimizer;
  std::unique_ptr<Pipeline> pipeline;

 private:
  void each(const std::function<void(size_t)>& body) {
    device_->launch([body] {
      for (size_t i = 0; i < kWidth; ++i) body(i);
    });
  }

  size_t layers_;
  std::shared_ptr<RunAheadDevice> device_;
};

// The same training with no pipeline.
Vector expected_weights(size_t layers, uint64_t steps) {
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
      gradient[block] = flowing * inputs[block];
    adamw_scalar(AdamWStep({}, 0.01, step, 1),
                 {weights.data(), nullptr, gradient.data(), exp_avg.data(), exp_avg_sq.data(), layers + 1});
  }
  return weights;
}

OptimizerOptions mode(bool streaming) {
  return {{}, std::nullopt, streaming, 1};
}

TEST(Pipeline, TheScheduleHoldsUnderRandomDelaysAndPoison) {
  for (const size_t layers : {1, 2, 3, 6}) {
    for (const bool streaming : {false, true}) {
      Trainer trainer(layers, mode(streaming), layers);
      const size_t steps = std::max<size_t>(layers, 3) - 1;
      for (size_t step = 0; step < steps; ++step) ASSERT_TRUE(trainer.step(layers > 2 ? step : 0).applied);
      EXPECT_EQ(trainer.weights(), expected_weights(layers, steps)) << layers << " layers, " << streaming;
    }
  }
}

TEST(Pipeline, TheScheduleHoldsWhicheverWeightsAreKept) {
  const std::vector<std::set<size_t>> choices = {{0, 1, 2, 3, 4, 5}, {3, 4, 5}, {0, 2}, {}, {1, 5}};
  for (const bool streaming : {false, true}) {
    Trainer trainer(6, mode(streaming));
    const size_t least = trainer.pipeline->device_bytes();
    for (const std::set<size_t>& layers : choices) {
      trainer.pipeline->keep_weights(layers);
      ASSERT_TRUE(trainer.step(layers.size() % 3).applied);
      EXPECT_EQ(trainer.pipeline->device_bytes() - trainer.pipeline->input_capacity(),
                least + layers.size() * kWidth * 4);
    }
    EXPECT_EQ(trainer.weights(), expected_weights(6, choices.size()));
  }
}

// There are more layers than the rings have pieces.
TEST(Pipeline, TheScheduleHoldsWithWeightsAndGradientsOnDisk) {
  for (const bool streaming : {false, true}) {
    const testing::TempFolder folder;
    Trainer trainer(9, mode(streaming), 1,
                    {.folders = {folder.path()}, .tiers = {4, 4, 4, 0, 4, 3, 4, 4, 1, 4}});
    trainer.throw_at = streaming ? 8 : 2;
    EXPECT_THROW(trainer.step(), Error);
    trainer.throw_at = SIZE_MAX;
    for (const std::set<size_t>& kept : {std::set<size_t>{}, {0, 3, 8}, {5}}) {
      trainer.pipeline->keep_weights(kept);
      ASSERT_TRUE(trainer.step(kept.size()).applied);
      trainer.pipeline->evaluate(trainer, {0, kWidth * 4});
    }
    EXPECT_GT(trainer.optimizer->disk_traffic().read, 0);
    EXPECT_EQ(trainer.weights(), expected_weights(9, 3));
  }
}

TEST(Pipeline, EvaluationSeesTheLatestUpdate) {
  Trainer trainer(5, mode(false));
  trainer.step(2);
  trainer.pipeline->evaluate(trainer, {0, kWidth * 4});
  float output = 1;
  for (const float weight : expected_weights(5, 1)) output *= weight;
  EXPECT_EQ(trainer.flowing.back(), output);
}

TEST(Pipeline, ADeferredStepThatFailsChangesNothing) {
  Trainer trainer(4, mode(false));
  trainer.throw_at = 1;
  EXPECT_THROW(trainer.step(), Error);
  trainer.throw_at = SIZE_MAX;
  trainer.not_finite_at = 0;
  EXPECT_FALSE(trainer.step().applied);
  trainer.not_finite_at = SIZE_MAX;
  EXPECT_TRUE(trainer.step().applied);
  EXPECT_EQ(trainer.weights(), expected_weights(4, 1));
}

TEST(Pipeline, AStreamingStepIsTornOnlyIfALayerWasUpdated) {
  Trainer trainer(4, mode(true));
  trainer.not_finite_at = 3;
  EXPECT_FALSE(trainer.step().applied);
  EXPECT_FALSE(trainer.optimizer->torn());
  trainer.not_finite_at = 1;
  EXPECT_FALSE(trainer.step().applied);
  EXPECT_TRUE(trainer.optimizer->torn());
  EXPECT_EQ(trainer.weights()[2], Trainer::first_weight(2));
  EXPECT_THROW(trainer.step(), Error);
}

TEST(Pipeline, DeviceMemoryDoesNotGrowWithDepthWhenInputsSpill) {
  Trainer shallow(3, mode(false));
  Trainer deep(7, mode(false));
  shallow.step(1);
  deep.step(5);
  EXPECT_EQ(shallow.pipeline->device_bytes(), deep.pipeline->device_bytes());
}

}  // namespace
}  // namespace tidemill::engine

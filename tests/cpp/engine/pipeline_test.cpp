#include "engine/pipeline.h"

#include <gtest/gtest.h>

#include "support/temp_folder.h"
#include "support/tiny_trainer.h"

namespace tidemill::engine {
namespace {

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

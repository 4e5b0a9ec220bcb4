#include <gtest/gtest.h>

#include <cmath>

#include "plan/cost.h"
#include "plan/training.h"

namespace tidemill {
namespace {

constexpr SavePath kPath{.ratio = 2, .storage_speed = 5, .codec_speed = 100, .copy_speed = 90};

TEST(Saving, TheSlowerOfCodecAndStorageSetsThePace) {
  SavePath path = kPath;
  EXPECT_DOUBLE_EQ(write_seconds(1000, path), 100);
  path.codec_speed = 4;
  EXPECT_DOUBLE_EQ(write_seconds(1000, path), 250);
}

TEST(Saving, TheFenceCopiesWhatFitsAndWaitsForTheRest) {
  SavePath path = kPath;
  EXPECT_DOUBLE_EQ(lazy_stall_seconds(1000, 100, path), 0);
  EXPECT_DOUBLE_EQ(lazy_stall_seconds(1000, 20, path), 80);
  path.staging_bytes = 500;
  EXPECT_DOUBLE_EQ(lazy_stall_seconds(1000, 20, path), 30);
  path.staging_bytes = 1000;
  EXPECT_DOUBLE_EQ(lazy_stall_seconds(1000, 20, path), 8);
}

TEST(Cost, DalysIntervalMinimisesTheExpectedRunTime) {
  const double between = 20000;
  for (const double stall : {1.0, 60.0, 2000.0}) {
    // Wall time for a unit of work under exponentially distributed failures.
    const auto slowdown = [&](double work) { return between * std::expm1((work + stall) / between) / work; };
    const double best = daly_interval(stall, between);
    EXPECT_LT(slowdown(best), slowdown(best * 1.02));
    EXPECT_LT(slowdown(best), slowdown(best * 0.98));
  }
  EXPECT_EQ(daly_interval(3 * between, between), between);
}

TEST(Cost, SavingFasterThanStorageNeverIdlesMoreThanTheMonth) {
  const Job job{.checkpoint_bytes = 1000, .interval_seconds = 25, .seconds_between_failures = 1e6};
  SavePath path = kPath;
  path.staging_bytes = 1000;
  const Costs costs = monthly_costs(job, path);
  EXPECT_DOUBLE_EQ(costs.blocking.idle_gpu_hours, 720);
  EXPECT_DOUBLE_EQ(costs.lazy.stall_seconds, 85);
  EXPECT_DOUBLE_EQ(costs.lazy.written_bytes, 5 * 720 * 3600.0);
  EXPECT_GE(costs.lazy.advised_interval_seconds, costs.lazy.write_seconds);
}

class Plan : public testing::Test {
 protected:
  TrainingPlan plan() const { return plan_training(model, work, hardware, kPath); }

  PlannedModel model{
      .outer = {50, 50}, .layers = std::vector<PlannedBlock>(10, {100, 100}), .hidden_size = 4};
  Workload work{.element_bytes = 2, .tokens = 8, .staging_bytes = {}};
  Hardware hardware{.host_bytes = 1e6, .device_bytes = {}, .flops = 64, .link_speed = 2, .update_speed = 1e9};
};

TEST_F(Plan, HostBytesAParameterFollowDtypeAndUpdate) {
  EXPECT_EQ(plan().host_bytes, 14 * 1050);
  work.element_bytes = 4;
  EXPECT_EQ(plan().host_bytes, 16 * 1050);
  work.streaming = true;
  EXPECT_EQ(plan().host_bytes, 12 * 1050 + 4 * 250);
  model.layers[0].trainable = 0;
  EXPECT_EQ(plan().state_bytes, 12 * 950 + 4 * 100);
}

TEST_F(Plan, LayerInputsSpillOnlyAsFarAsTheCapDemands) {
  const TrainingPlan roomy = plan();
  EXPECT_EQ(roomy.input_bytes, 11 * 64);
  hardware.device_bytes = roomy.device_bytes - 65;
  EXPECT_EQ(plan().spilled_bytes, 2 * 64);
  EXPECT_EQ(plan().host_bytes, roomy.host_bytes + 2 * 64);
  EXPECT_TRUE(plan().fits_device);
  hardware.device_bytes = roomy.slot_bytes;
  EXPECT_EQ(plan().input_bytes, 3 * 64);
  EXPECT_FALSE(plan().fits_device);
}

TEST_F(Plan, StagingTakesHalfOfWhatIsToSpareUnlessGiven) {
  EXPECT_EQ(plan().staging_bytes, plan().state_bytes);
  hardware.host_bytes = plan().host_bytes + 100;
  EXPECT_EQ(plan().staging_bytes, 50);
  EXPECT_TRUE(plan().fits_host);
  work.staging_bytes = 101;
  EXPECT_FALSE(plan().fits_host);
}

TEST_F(Plan, ExpertsNeedMoreTokensToHideTheirUpload) {
  EXPECT_EQ(plan().tokens_to_hide_transfers, 32);
  model.active_share = 0.25;
  EXPECT_EQ(plan().tokens_to_hide_transfers, 128);
}

}  // namespace
}  // namespace tidemill

#include "engine/adamw.h"

#include <gtest/gtest.h>
#include <hwy/targets.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <random>
#include <vector>

#include "base/halves.h"
#include "engine/block.h"
#include "engine/host_access.h"
#include "engine/optimizer.h"
#include "tidemill/error.h"

namespace tidemill::engine {
namespace {

constexpr size_t kCount = 11 * kElementAlignment;

// Over many orders of magnitude, with zeros.
std::vector<float> random_floats(size_t count, uint32_t seed) {
  std::mt19937 random(seed);
  std::vector<float> values(count);
  for (float& value : values) {
    const int exponent = -static_cast<int>(random() % 70);
    value =
        random() % 16 == 0 ? 0 : std::ldexp(std::uniform_real_distribution<float>(-1, 1)(random), exponent);
  }
  return values;
}

struct Halves {
  explicit Halves(const std::vector<float>& values) : upper(values.size()), lower(values.size()) {
    for (size_t i = 0; i < values.size(); ++i) {
      const auto bits = std::bit_cast<uint32_t>(values[i]);
      split_halves(&bits, 1, &upper[i], &lower[i]);
    }
  }
  bool operator==(const Halves&) const = default;

  std::vector<uint16_t> upper;
  std::vector<uint16_t> lower;
};

struct Trained {
  Trained(decltype(adamw)* kernel, bool bfloat16) {
    for (uint32_t step = 1; step <= 3; ++step) {
      const auto gradient = random_floats(kCount, step);
      const Halves rounded(gradient);
      AdamWSlice slice{weights.data(), nullptr, gradient.data(), exp_avg.data(), exp_avg_sq.data(), kCount};
      if (bfloat16) {
        slice.weight = halves.upper.data();
        slice.lower = halves.lower.data();
        slice.gradient = rounded.upper.data();
      }
      kernel(AdamWStep({.weight_decay = 0.1}, 1e-3, step, 0.7), slice);
    }
  }
  bool operator==(const Trained&) const = default;

  std::vector<float> weights = random_floats(kCount, 0);
  Halves halves{weights};
  std::vector<float> exp_avg = std::vector<float>(kCount);
  std::vector<float> exp_avg_sq = std::vector<float>(kCount);
};

template <typename Body>
void on_every_target(const Body& body) {
  for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
    SCOPED_TRACE(hwy::TargetName(target));
    hwy::SetSupportedTargetsForTest(target);
    body(false);
    body(true);
  }
  hwy::SetSupportedTargetsForTest(0);
}

TEST(AdamW, EveryTargetGivesTheScalarBits) {
  on_every_target(
      [](bool bfloat16) { EXPECT_TRUE(Trained(adamw, bfloat16) == Trained(adamw_scalar, bfloat16)); });
}

TEST(AdamW, EveryTargetSumsSquaresAndSeesWhatIsNotFinite) {
  on_every_target([](bool bfloat16) {
    for (const float last : {0.5F, NAN, -INFINITY, 1e20F}) {
      auto values = random_floats(kCount, 1);
      values.back() = last;
      const Halves rounded(values);
      const void* data = bfloat16 ? static_cast<const void*>(rounded.upper.data()) : values.data();
      const double sum = sum_of_squares(data, bfloat16, kCount);
      if (last == 0.5F) {
        EXPECT_NEAR(sum / sum_of_squares_scalar(data, bfloat16, kCount), 1, 1e-6);
      } else {
        EXPECT_FALSE(std::isfinite(sum));
      }
    }
  });
}

std::vector<float> master(Block& block, size_t parameter, size_t count) {
  const auto tensor = block.tensor(parameter, Plane::kMaster);
  std::vector<float> values(count);
  read_host_tensor(tensor, {values.data(), DType::kFloat32, tensor.view.shape});
  return values;
}

TEST(Block, OnlyTrainableMatricesDecay) {
  for (const bool bfloat16 : {false, true}) {
    const std::vector<Parameter> parameters = {{{6}, true}, {{2, 3}, false}, {{2, 3}, true}};
    const auto block = std::make_shared<Block>(parameters, bfloat16);
    std::vector<float> start(6, 1.001F);
    for (size_t i = 0; i < 3; ++i) {
      write_host_tensor(block->tensor(i, Plane::kMaster),
                        {start.data(), DType::kFloat32, parameters[i].shape});
    }
    const Buffer zeros(block->gradient_bytes());
    block->update(AdamWStep({.weight_decay = 0.5}, 1, 1, 1), zeros.bytes(), 1);
    EXPECT_EQ(master(*block, 0, 6), start);
    EXPECT_EQ(master(*block, 1, 6), start);
    EXPECT_EQ(master(*block, 2, 6), std::vector<float>(6, 1.001F / 2));
    EXPECT_THROW(block->tensor(1, Plane::kExpAvg), Error);
  }
}

TEST(Block, LargePlanesStartAtAHugePage) {
  const auto block = std::make_shared<Block>(std::vector<Parameter>{{{kHugePageBytes / 2 + 1}}}, true);
  EXPECT_EQ(reinterpret_cast<uintptr_t>(block->weights.memory().data()) % kHugePageBytes, 0);
  for (const Plane plane : {Plane::kExpAvg, Plane::kExpAvgSq}) {
    EXPECT_EQ(reinterpret_cast<uintptr_t>(block->tensor(0, plane).view.data) % kHugePageBytes, 0);
  }
}

size_t resident_bytes(void* start, size_t bytes) {
  const size_t page = getpagesize();
  std::vector<unsigned char> pages(ceil_div(bytes, page));
  EXPECT_EQ(mincore(start, bytes, pages.data()), 0);
  return page * std::ranges::count_if(pages, [](unsigned char flags) { return (flags & 1) != 0; });
}

TEST(Optimizer, TouchesItsMemoryBeforePinningLoadingOrARestoreCan) {
  const Buffer probe(1);
  const size_t untouched = resident_bytes(probe.data(), 1);
  probe.populate();
  if (resident_bytes(probe.data(), 1) == untouched) GTEST_SKIP() << "this kernel cannot populate pages";

  constexpr size_t kElements = 7 << 19;
  const auto block = std::make_shared<Block>(std::vector<Parameter>{{{kElements}}}, true);
  Optimizer optimizer({block}, {.adamw = {}, .max_grad_norm = {}, .threads = 3});
  EXPECT_EQ(resident_bytes(block->weights.memory().data(), 2 * kElements), 2 * kElements);
  EXPECT_EQ(resident_bytes(block->lower.memory().data(), 2 * kElements), 2 * kElements);
  EXPECT_EQ(resident_bytes(optimizer.gradient(0).data(), 2 * kElements), 2 * kElements);
  void* moment = block->tensor(0, Plane::kExpAvg).view.data;
  EXPECT_EQ(resident_bytes(moment, 4 * kElements), 0);
  optimizer.begin_overwrite();
  EXPECT_EQ(resident_bytes(moment, 4 * kElements), 4 * kElements);
}

TEST(Block, ResultsDoNotDependOnTheThreadCount) {
  constexpr size_t kLarge = 14200 * kElementAlignment;
  const auto gradient = random_floats(kLarge, 1);
  const auto run = [&](size_t threads) {
    const auto block = std::make_shared<Block>(std::vector<Parameter>{{{kLarge}}}, false);
    const ConstBytes bytes = std::as_bytes(std::span(gradient));
    block->update(AdamWStep({}, 1, 1, 1), bytes, threads);
    return std::pair(block->sum_of_squares(bytes, threads), master(*block, 0, kLarge));
  };
  const auto alone = run(1);
  EXPECT_TRUE(alone == run(3));
  EXPECT_NEAR(alone.first / sum_of_squares_scalar(gradient.data(), false, kLarge), 1, 1e-6);
}

}  // namespace
}  // namespace tidemill::engine

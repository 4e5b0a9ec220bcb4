#include "engine/narrow.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <random>

#include "engine/block.h"
#include "engine/host_access.h"

namespace tidemill::engine {
namespace {

TEST(Narrow, EveryValueOfSixteenBitsComesBack) {
  for (const DType dtype : {DType::kBFloat16, DType::kFloat16}) {
    for (uint32_t bits = 0; bits <= 0xFFFF; ++bits) ASSERT_EQ(narrow(dtype, widen(dtype, bits)), bits);
  }
  EXPECT_EQ(std::bit_cast<float>(widen(DType::kFloat16, 0x7BFF)), 65504);
  EXPECT_EQ(std::bit_cast<float>(widen(DType::kFloat16, 0x8001)), -0x1p-24F);
}

TEST(Narrow, RoundsToTheNearestValue) {
  for (const DType dtype : {DType::kBFloat16, DType::kFloat16}) {
    for (uint32_t bits = 0; bits < 0x7BFF; ++bits) {
      const double low = std::bit_cast<float>(widen(dtype, bits));
      const auto middle = float((low + std::bit_cast<float>(widen(dtype, bits + 1))) / 2);
      ASSERT_EQ(narrow(dtype, std::bit_cast<uint32_t>(middle) - 1), bits);
      ASSERT_EQ(narrow(dtype, std::bit_cast<uint32_t>(middle) + 1), bits + 1);
    }
  }
}

TEST(Narrow, AnyFloat32ReadsBackExactlyUntilTheBytesAreWritten) {
  constexpr int64_t kCount = 999;
  for (const DType dtype : {DType::kBFloat16, DType::kFloat16}) {
    const auto block =
        std::make_shared<Block>(std::vector<Parameter>{{{kCount}, false, dtype}, {{3}}}, false);
    EXPECT_EQ(block->offset(0), kElementAlignment);
    EXPECT_EQ(block->weights.size(), kElementAlignment * 4 + 2048);
    std::vector<uint32_t> given(kCount);
    std::ranges::generate(given, std::mt19937());
    std::vector<uint32_t> found(kCount);
    std::vector<uint16_t> held(kCount);
    write_host_tensor(block->tensor(0, Plane::kMaster), {given.data(), DType::kFloat32, {kCount}});
    read_host_tensor(block->tensor(0, Plane::kMaster), {found.data(), DType::kFloat32, {kCount}});
    EXPECT_EQ(found, given);
    EXPECT_FALSE(block->is_exact(0));

    read_host_tensor(block->tensor(0, Plane::kBytes), {held.data(), DType::kUInt8, {2 * kCount}});
    write_host_tensor(block->tensor(0, Plane::kBytes), {held.data(), DType::kUInt8, {2 * kCount}});
    EXPECT_TRUE(block->is_exact(0));
    read_host_tensor(block->tensor(0, Plane::kMaster), {found.data(), DType::kFloat32, {kCount}});
    for (size_t i = 0; i < kCount; ++i) ASSERT_EQ(found[i], widen(dtype, narrow(dtype, given[i])));
  }
}

}  // namespace
}  // namespace tidemill::engine

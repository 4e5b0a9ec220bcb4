#include <gtest/gtest.h>

#include <fstream>

#include "base/dtype.h"
#include "base/halves.h"
#include "base/machine.h"
#include "support/temp_folder.h"
#include "tidemill/error.h"

namespace tidemill {
namespace {

void write(const std::filesystem::path& file, const char* text) {
  std::filesystem::create_directories(file.parent_path());
  std::ofstream(file) << text;
}

TEST(ByteSize, RefusesShapesThatWouldOverflow) {
  EXPECT_EQ(byte_size(DType::kFloat32, Shape{}), 4);
  EXPECT_EQ(byte_size(DType::kBFloat16, Shape{3, 0, 5}), 0);
  EXPECT_FALSE(checked_byte_size(DType::kUInt8, Shape{int64_t{1} << 32, int64_t{1} << 32}));
  EXPECT_THROW(byte_size(DType::kUInt8, Shape{-1}), Error);
}

TEST(Halves, RestoreEveryKindOfValueExactly) {
  for (const uint32_t bits : {0U, 0x3F808000U, 0x3F818000U, 0x3F807FFFU, 0x7F7FFFFFU, 0xFFFFFFFFU}) {
    uint16_t upper = 0;
    uint16_t lower = 0;
    uint32_t back = 1;
    split_halves(&bits, 1, &upper, &lower);
    join_halves(&upper, &lower, 1, &back);
    EXPECT_EQ(back, bits);
  }
}

TEST(Machine, HonoursTheTightestCgroupLimit) {
  const testing::TempFolder root;
  write(root.path() / "proc/meminfo", "MemTotal: 9000 kB\nMemAvailable: 8000 kB\n");
  EXPECT_EQ(available_memory(root.path()), 8000 * 1024);

  write(root.path() / "proc/self/cgroup", "0::/job/task\n");
  write(root.path() / "sys/fs/cgroup/job/task/memory.max", "max\n");
  write(root.path() / "sys/fs/cgroup/job/memory.max", "5000\n");
  write(root.path() / "sys/fs/cgroup/job/memory.current", "3000\n");
  write(root.path() / "sys/fs/cgroup/job/memory.stat", "anon 2000\ninactive_file 1000\n");
  write(root.path() / "sys/fs/cgroup/job/cpu.max", "50000 100000\n");
  EXPECT_EQ(available_memory(root.path()), 3000);
  EXPECT_EQ(available_cores(root.path()), 1);

  write(root.path() / "proc/self/cgroup", "4:memory:/old\n");
  write(root.path() / "sys/fs/cgroup/memory/old/memory.limit_in_bytes", "700\n");
  write(root.path() / "sys/fs/cgroup/memory/old/memory.usage_in_bytes", "200\n");
  EXPECT_EQ(available_memory(root.path()), 500);
}

}  // namespace
}  // namespace tidemill

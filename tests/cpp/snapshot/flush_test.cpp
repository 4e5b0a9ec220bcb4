#include "snapshot/flush.h"

#include <gtest/gtest.h>

#include <fstream>
#include <future>

#include "base/parallel.h"
#include "support/temp_folder.h"

namespace tidemill::testing {
namespace {

using snapshot::Flush;
using snapshot::StagingPool;

ConstBytes bytes_of(const std::string& text) {
  return std::as_bytes(std::span(text));
}

struct ScriptedFile : store::WriteFile {
  void append(std::span<const ConstBytes> /*blocks*/) override { on_append(); }
  void finish() override { finished = true; }

  std::function<void()> on_append;
  bool finished = false;
};

TEST(Flush, KeepsEachThreadsBytesTogetherAtTheOffsetItReturns) {
  const TempFolder folder;
  const std::string path = folder.path() / "file";
  const auto file = store::local_storage()->create(path);
  StagingPool pool(1);
  // The first is longer than the whole pool, and some are empty.
  const auto piece = [&](size_t i) {
    return std::string(i == 0 ? 6 * pool.block_bytes() : i % 7 * 30'011, char('A' + i));
  };
  std::vector<uint64_t> offsets(40);
  Flush flush(*file, pool);
  parallel_for(offsets.size(), 4, [&](size_t i, size_t) { offsets[i] = flush.append(bytes_of(piece(i))); });
  flush.finish();

  ASSERT_EQ(std::filesystem::file_size(path), flush.size());
  std::string written(flush.size(), '\0');
  std::ifstream(path).read(written.data(), std::ssize(written));
  for (size_t i = 0; i < offsets.size(); ++i)
    EXPECT_TRUE(written.substr(offsets[i], piece(i).size()) == piece(i)) << i;
}

TEST(Flush, AFailedWriteReachesEveryThreadThatWaitsForABlock) {
  ScriptedFile file;
  file.on_append = [] {
    std::this_thread::sleep_for(std::chrono::milliseconds(30));
    throw Error("disk full");
  };
  StagingPool pool(1);
  Flush flush(file, pool);
  const std::string piece(300'000, 'x');
  parallel_for(4, 4, [&](size_t, size_t) {
    EXPECT_THROW(for (int i = 0; i < 100; ++i) flush.append(bytes_of(piece)), Error);
  });
  EXPECT_THROW(flush.finish(), Error);
  EXPECT_FALSE(file.finished);
}

TEST(Flush, RunsAheadOfTheDiskIntoResidentBlocksOnly) {
  StagingPool pool(1 << 30);
  pool.make_room_for(1 << 30);
  std::vector<snapshot::Block> fenced(7);
  for (snapshot::Block& block : fenced) block = pool.acquire(StagingPool::kFence);
  fenced.clear();
  const uint64_t resident = pool.allocated_bytes();

  std::promise<void> disk;
  ScriptedFile file;
  file.on_append = [ready = disk.get_future().share()] { ready.wait(); };
  Flush flush(file, pool);
  const std::string block(pool.block_bytes(), 'x');
  // Two more than its own. The seventh is the devices' own.
  for (int i = 0; i < 6; ++i) flush.append(bytes_of(block));
  auto next = std::async(std::launch::async, [&] { flush.append(bytes_of("x")); });
  EXPECT_EQ(next.wait_for(std::chrono::milliseconds(30)), std::future_status::timeout);
  disk.set_value();
  next.get();
  flush.finish();
  EXPECT_EQ(pool.allocated_bytes(), resident);
}

}  // namespace
}  // namespace tidemill::testing

#include "offload/disk.h"

#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <future>
#include <numeric>
#include <random>

#include "base/parallel.h"
#include "support/temp_folder.h"

namespace tidemill::offload {
namespace {

namespace fs = std::filesystem;
using Data = std::vector<std::byte>;

Data noise(size_t bytes, uint64_t seed) {
  Data data(round_up(bytes, 8));
  std::generate_n(reinterpret_cast<uint64_t*>(data.data()), data.size() / 8, std::mt19937_64(seed));
  data.resize(bytes);
  return data;
}

Ranges first(size_t bytes) {
  Ranges ranges;
  ranges.add(0, bytes);
  return ranges;
}

// One array with padding at its end, and buffers of only four segments.
struct OnDisk {
  explicit OnDisk(size_t size) : bytes(size), array(size + 100, first(size), &disk.volume, true) {
    disk.open(0);
  }

  void write(const Data& data, size_t begin, size_t end) const {
    backing->write(begin, end - begin, &data[begin]);
    backing->flush();
  }
  Data read() const {
    Data data(bytes);
    backing->read(0, bytes, data.data());
    return data;
  }

  fs::path path() const { return *fs::directory_iterator(folder.path()); }
  void overwrite(size_t offset, ConstBytes data) const {
    std::fstream file(path(), std::ios::in | std::ios::out | std::ios::binary);
    file.seekp(offset).write(reinterpret_cast<const char*>(data.data()), data.size());
  }

  const size_t bytes;
  testing::TempFolder folder;
  Disk disk{{folder.path()}};
  Array array;
  std::shared_ptr<snapshot::Backing> backing = disk.backing(array, 0, bytes, 1);
};

TEST(Disk, WritesInAnyOrderFromManyThreadsOutgrowTheBuffers) {
  const OnDisk state(6 * kSegmentBytes + 12345);
  EXPECT_TRUE(state.read() == Data(state.bytes));
  const Data data = noise(state.bytes, 1);
  constexpr size_t kRun = 200'001;
  std::vector<size_t> order(ceil_div(data.size(), kRun));
  std::iota(order.begin(), order.end(), 0);
  std::ranges::shuffle(order, std::mt19937());
  const auto in_runs = [&](const std::function<void(size_t, size_t)>& body) {
    parallel_for(order.size(), 6, [&](size_t item, size_t) {
      body(order[item] * kRun, std::min(kRun, data.size() - order[item] * kRun));
    });
  };
  in_runs([&](size_t start, size_t count) { state.backing->write(start, count, &data[start]); });
  state.backing->flush();
  Data found(data.size());
  in_runs([&](size_t start, size_t count) { state.backing->read(start, count, &found[start]); });
  EXPECT_TRUE(found == data);
  EXPECT_GT(state.disk.volume.traffic().written, data.size());
}

TEST(Disk, DamagedStaleAndMisplacedDataAreAllRefused) {
  const OnDisk state(2 * kSegmentBytes);
  const Data earlier = noise(state.bytes, 1);
  const Data data = noise(state.bytes, 2);
  const std::byte flipped = data[0] ^ std::byte{0x80};
  state.write(earlier, 0, state.bytes);
  for (const ConstBytes wrong : {ConstBytes(&flipped, 1), ConstBytes(earlier).first(kSegmentBytes),
                                 ConstBytes(data).last(kSegmentBytes)}) {
    state.write(data, 0, state.bytes);
    state.overwrite(0, wrong);
    EXPECT_THROW(state.read(), Error);
  }
}

TEST(Disk, ADamagedSegmentIsGoodAgainOnlyOnceAllOfItIsWritten) {
  const OnDisk state(9000);
  const Data data = noise(state.bytes, 1);
  state.write(data, 0, state.bytes);
  state.overwrite(4000, noise(8, 2));
  state.write(data, 0, 3000);
  EXPECT_THROW(state.read(), Error);
  state.write(data, 3001, state.bytes);
  EXPECT_THROW(state.read(), Error);
  state.write(data, 3000, 3001);
  EXPECT_TRUE(state.read() == data);
}

TEST(Disk, AForkedChildCannotWriteOrRemoveTheFile) {
  testing::TempFolder folder;
  std::optional<StateFile> file(folder.path());
  const Buffer page(4096);
  file->write(0, page.bytes());
  const pid_t child = fork();
  if (child == 0) {
    try {
      file->write(page.size(), page.bytes());
    } catch (const Error&) {
      file.reset();
      _exit(0);
    }
    _exit(1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
  EXPECT_EQ(state_file_bytes(folder.path()), page.size());
}

TEST(Volume, StopsUsingSparePlacesWhenCheckpointsNeedTheRoom) {
  const testing::TempFolder folder;
  if (fs::space(folder.path()).available < uint64_t{2} << 30) GTEST_SKIP() << "there is no space to spare";
  Volume volume({folder.path()});
  const Volume::Home home = volume.add_home(kSegmentBytes);
  volume.reserve();
  Lease held = volume.share(home);
  Lease spare = volume.claim(home);
  EXPECT_TRUE(spare->spare);
  const auto huge_save = volume.note_unsaved(uint64_t{1} << 60);
  auto next = std::async(std::launch::async, [&] { return volume.claim(home); });
  next.wait_for(std::chrono::milliseconds(30));  // Time to take a spare place by mistake.
  held = nullptr;
  EXPECT_FALSE(next.get()->spare);
  spare = nullptr;
  EXPECT_EQ(state_file_bytes(folder.path()), kSegmentBytes);
}

TEST(Volume, RefusesMoreThanTheFileSystemHas) {
  const testing::TempFolder folder;
  Volume volume({folder.path()});
  volume.add_home(uint64_t{1} << 60);
  EXPECT_THROW(volume.reserve(), Error);
  EXPECT_EQ(state_file_bytes(folder.path()), 0);
}

}  // namespace
}  // namespace tidemill::offload

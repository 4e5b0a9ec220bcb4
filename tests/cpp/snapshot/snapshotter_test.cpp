#include <gtest/gtest.h>

#include <thread>

#include "base/halves.h"
#include "engine/backings.h"
#include "support/saved_state.h"
#include "support/temp_folder.h"
#include "tidemill/checkpointer.h"

namespace tidemill::testing {
namespace {

using snapshot::lazy_request;
constexpr uint64_t kMiB = 1 << 20;

// About 3 MiB, in tiles that do not divide it.
State large() {
  return State(150, 5000);
}

auto fresh() {
  return std::make_shared<MemoryStorage>();
}

TEST(Snapshotter, StagesAtTheFenceWhatTheDiskHasNotTaken) {
  Saves run(fresh(), store::keep_all(), {.staging_bytes = 64 * kMiB});
  Gate gate(*run.storage, "create");
  State state = large();
  const auto save = run.start(1, lazy_request(state.set(1).tensors()));
  save->fence();
  state.set(2);
  EXPECT_FALSE(save->wait_for(0));
  gate.open();
  save->result();
  EXPECT_EQ(run.restore(large()), 1);
  EXPECT_LT(save->stats().stored_bytes, save->stats().raw_bytes);
}

TEST(Snapshotter, KeepsUpWithEveryStepThroughAPoolOfOneChunk) {
  Saves run(fresh(), store::keep_all(), {.staging_bytes = 1, .threads = 3});
  State state = large();
  std::shared_ptr<snapshot::Save> save;
  for (int64_t step = 1; step <= 6; ++step) {
    snapshot::Request request = lazy_request(state.set(step).tensors());
    request.sources[1].lazy = step % 2 == 0;
    save = run.start(step, std::move(request));
    save->fence();
  }
  save->result();
  EXPECT_LT(run.snapshotter.staging_allocated(), 6 * kMiB);
  for (const store::Checkpoint& checkpoint : run.folder->list()) {
    snapshot::restore(*store::Reader::open_folder(run.storage, checkpoint.path),
                      snapshot::restore_request(state.tensors()));
    EXPECT_TRUE(state.is(checkpoint.step));
  }
  EXPECT_EQ(run.folder->steps().size(), 6);
}

TEST(Snapshotter, AFailureWakesAFenceThatWaitsForRoom) {
  Saves run;
  run.storage->before = [](std::string_view operation) {
    if (operation != "create") return;
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
    throw Error("disk full");
  };
  State state = large();
  const auto save = run.start(1, lazy_request(state.set(1).tensors()));
  save->fence();
  state.set(2);
  EXPECT_THROW(save->result(), Error);
  for (const store::Listed& left : run.storage->list("run")) EXPECT_EQ(left.name, ".lock");
}

TEST(Snapshotter, AThirdSaveWaitsForTheFirst) {
  Saves run;
  Gate gate(*run.storage, "finish");
  run.start(1, {});
  run.start(2, {});
  auto third = std::async(std::launch::async, [&] { return run.start(3, {}); });
  EXPECT_EQ(third.wait_for(std::chrono::milliseconds(50)), std::future_status::timeout);
  gate.open();
  third.get()->result();
  EXPECT_EQ(run.folder->steps(), (std::vector<int64_t>{1, 2, 3}));
}

TEST(Snapshotter, DiscardsASaveWhoseTensorWasWrittenAroundTheFence) {
  Saves run;
  Gate gate(*run.storage, "create");
  State state;
  const auto save = run.start(1, lazy_request(state.set(1).tensors()));
  state.set(2);
  gate.open();
  EXPECT_THROW(save->result(), store::Discarded);
  EXPECT_EQ(run.restore(), -1);
}

// The weights are held as halves under a Region, as in the Engine.
struct Held {
  void write(int64_t step) {
    split_halves(state.set(step).weights.data(), upper.size(), upper.data(), lower.data());
  }

  snapshot::Request request(int64_t step) {
    counter = step;
    snapshot::Request request = lazy_request(state.tensors());
    request.sources[0].tensor.view.data = &counter;
    request.sources[0].lazy = false;
    request.sources[1].tensor.view.data = nullptr;
    request.sources[1].tensor.backing = engine::halves_at(upper.data(), lower.data());
    request.sources[1].tensor.region = region;
    return request;
  }

  State state = large();
  int64_t counter = 0;
  std::vector<uint16_t> upper = std::vector<uint16_t>(state.weights.size());
  std::vector<uint16_t> lower = upper;
  std::shared_ptr<snapshot::Region> region = std::make_shared<snapshot::Region>();
};

TEST(Region, ASaveSeesTheUpdateAnnouncedBeforeItAndNotTheNext) {
  Saves run;
  Held held;
  held.region->announce_write();
  const auto save = run.start(1, held.request(1));
  held.region->announce_write();
  const std::jthread updates([&] {
    for (const int64_t step : {1, 2}) {
      held.region->begin_write();
      held.write(step);
      held.region->end_write();
    }
  });
  save->result();
  EXPECT_EQ(run.restore(large()), 1);
}

TEST(Region, AFailedUpdateFailsTheSaveThatWaitsForIt) {
  Saves run;
  Held held;
  held.region->announce_write();
  const auto save = run.start(1, held.request(1));
  held.region->begin_write();
  held.region->end_write(std::make_exception_ptr(Error("half done")));
  EXPECT_THROW(save->result(), Error);
}

// By the CPU device's memory: enough, and too little for the codec.
class OnDevice : public ::testing::TestWithParam<uint64_t> {
 protected:
  std::shared_ptr<device::Device> device =
      device::open_cpu({.memory_limit = GetParam(), .max_jitter_seconds = 2e-4});
  snapshot::OpenDevice open = [this](DeviceIndex) { return device; };
};
INSTANTIATE_TEST_SUITE_P(EncodedThereOrCopiedRaw, OnDevice, ::testing::Values(32 * kMiB, kMiB));

TEST_P(OnDevice, TensorsAreSavedLazilyAndRestoredInPlace) {
  Saves run(fresh(), store::keep_all(), {.staging_bytes = 1, .open_device = open});
  State state = large();
  std::shared_ptr<snapshot::Save> save;
  for (int64_t step = 1; step <= 3; ++step) {
    snapshot::Request request = lazy_request(state.set(step).tensors(0));
    request.sources[0].lazy = false;
    save = run.start(step, std::move(request));
    save->fence();
  }
  state.set(4);
  const std::string path = save->result();
  EXPECT_EQ(device->free_bytes() < GetParam(), GetParam() > kMiB);
  EXPECT_EQ(run.snapshotter.take_warnings().size(), GetParam() == kMiB);
  EXPECT_EQ(run.restore(large()), 3);

  const auto restore = [&] {
    snapshot::restore(*store::Reader::open_folder(run.storage, path),
                      snapshot::restore_request(state.tensors(0)), {2, open});
  };
  restore();
  EXPECT_TRUE(state.is(3));
  run.storage->contents(path + "/rank-0.tide")[100000] ^= 1;
  EXPECT_THROW(restore(), CorruptionError);
}

TEST_P(OnDevice, AWriteAroundTheFenceIsNoticed) {
  Saves run(fresh(), store::keep_all(), {.staging_bytes = 1, .open_device = open});
  Gate gate(*run.storage, "create");
  // The first save fills the pool, which holds up the lane before it reaches the second.
  State blocker(400, 5000);
  State state;
  run.start(1, lazy_request(blocker.set(1).tensors(0)));
  const auto save = run.start(2, lazy_request(state.set(2).tensors(0)));
  state.set(3);
  gate.open();
  EXPECT_THROW(save->result(), store::Discarded);
  EXPECT_EQ(run.restore(State(400, 5000)), 1);
}

TEST(OnADeviceWithKernels, AWriteOfOneValueIsNoticed) {
  Saves run(fresh(), store::keep_all(),
            {.staging_bytes = 1, .open_device = [](DeviceIndex) { return device::open_cpu(); }});
  Gate gate(*run.storage, "create");
  State blocker(1000, 5000);
  State state;
  run.start(1, lazy_request(blocker.set(1).tensors(0)));
  const auto save = run.start(2, lazy_request(state.set(2).tensors(0)));
  state.weights[1] ^= 1;
  gate.open();
  EXPECT_THROW(save->result(), store::Discarded);
}

TEST(Digests, ShowOneChangedValueAnywhereInATransposedTensor) {
  for (const DeviceIndex place : {kHost, DeviceIndex{0}}) {
    Saves run(fresh(), store::keep_all(), {.open_device = [](DeviceIndex) { return device::open_cpu(); }});
    State small;
    run.start(1, lazy_request(small.set(1).tensors(place)))->result();
    State state(2000, 5000);  // More tiles than a device gathers at once.
    snapshot::Request request = lazy_request(state.set(1).tensors(place));
    request.sources[1].tensor.strides = {1, 2000};
    const std::vector<uint64_t> before = run.snapshotter.digests(request);
    for (const size_t at : {size_t{1}, state.weights.size() - 2}) {
      state.weights[at] ^= 1;
      const std::vector<uint64_t> after = run.snapshotter.digests(request);
      EXPECT_EQ(after[0], before[0]);
      EXPECT_NE(after[1], before[1]);
      state.weights[at] ^= 1;
    }
    EXPECT_EQ(run.snapshotter.digests(request), before);
  }
}

TEST_P(OnDevice, ManyBatchesPassThroughAnyPool) {
  for (const uint64_t staging : {uint64_t{1}, 6 * kMiB, 64 * kMiB}) {
    Saves run(fresh(), store::keep_all(), {.staging_bytes = staging, .open_device = open});
    State state(600, 5000);
    std::shared_ptr<snapshot::Save> save;
    for (int64_t step = 1; step <= 2; ++step) {
      save = run.start(step, lazy_request(state.set(step).tensors(0)));
      save->fence();
    }
    state.set(3);
    save->result();
    EXPECT_EQ(run.restore(State(600, 5000)), 2);
  }
}

TEST_P(OnDevice, TwoDevicesShareAPoolOfOneChunk) {
  Saves run(fresh(), store::keep_all(), {.staging_bytes = 0, .open_device = [](DeviceIndex) {
                                           return device::open_cpu({.memory_limit = GetParam()});
                                         }});
  State first(400, 5000);
  State second(400, 5000);
  Tensors tensors = first.set(1).tensors(0);
  tensors["other"] = second.set(2).tensors(1).at("weights");
  const std::string path = run.start(1, lazy_request(tensors))->result();
  second.set(3).counter[0] = 2;
  snapshot::restore(*store::Reader::open_folder(run.storage, path),
                    snapshot::restore_request({{"other", second.tensors().at("weights")}}));
  EXPECT_TRUE(second.is(2));
  EXPECT_EQ(run.restore(State(400, 5000)), 1);
}

TEST_P(OnDevice, ATransposedTensorIsReadWhereItLies) {
  Saves run(fresh(), store::keep_all(), {.staging_bytes = 1, .open_device = open});
  State state = large();
  state.set(1);
  std::vector<uint32_t> transposed(state.weights.size());
  for (size_t i = 0; i < transposed.size(); ++i) transposed[i % 5000 * 150 + i / 5000] = state.weights[i];
  snapshot::Request request = lazy_request(state.tensors(0));
  request.sources[1].tensor.view.data = transposed.data();
  request.sources[1].tensor.strides = {1, 150};
  std::ranges::fill(state.weights, 0);
  run.start(1, std::move(request))->result();
  EXPECT_EQ(run.restore(large()), 1);
}

TEST(OnADeviceWithKernels, TheFenceDoesNotWaitForTheLastDownloads) {
  // The pool holds one chunk of the state, and the disk takes nothing.
  Saves run(fresh(), store::keep_all(),
            {.staging_bytes = 0, .open_device = [](DeviceIndex) { return device::open_cpu(); }});
  Gate gate(*run.storage, "create");
  State state(300, 5000);
  const auto save = run.start(1, lazy_request(state.set(1).tensors(0)));
  save->fence();
  state.set(2);
  gate.open();
  save->result();
  EXPECT_EQ(run.restore(State(300, 5000)), 1);
}

TEST(Restore, ReadsOnlyTheChunksOfThePartAskedFor) {
  Saves run;
  State state(2000, 500);
  const std::string path = run.start(1, lazy_request(state.set(1).tensors()))->result();
  std::vector<uint32_t> part(10 * 7);
  snapshot::RestoreRequest request =
      snapshot::restore_request({{"weights", {part.data(), DType::kFloat32, {10, 7}}}});
  request.targets[0].offset = Shape{1400, 30};
  run.storage->bytes_read = 0;
  snapshot::restore(*store::Reader::open_folder(run.storage, path), request);
  EXPECT_LT(run.storage->bytes_read, kMiB);
  for (size_t i = 0; i < part.size(); ++i)
    ASSERT_EQ(part[i], state.weights[(1400 + i / 7) * 500 + 30 + i % 7]);
}

TEST(PublicApi, SavesAndRestoresOnARealDisk) {
  const TempFolder folder;
  State state(1300, 5000);  // Large enough for direct I/O.
  {
    Checkpointer checkpointer(folder.path() / "a/b", {.keep = 1});
    EXPECT_FALSE(checkpointer.restore(state.tensors()));
    checkpointer.save(1, state.set(1).tensors());
    EXPECT_THROW(Checkpointer(folder.path() / "a/b").save(2, {}), Error);
    checkpointer.fence();
    state.set(2);
  }
  EXPECT_EQ(Checkpointer(folder.path() / "a/b").restore(state.tensors()), 1);
  EXPECT_TRUE(state.is(1));

  State small;
  save(small.set(5).tensors(), folder.path() / "file");
  EXPECT_EQ(list_tensors(folder.path() / "file").at("weights").shape, small.shape);
  EXPECT_THROW(load(state.tensors(), folder.path() / "file"), Error);
  EXPECT_TRUE(state.is(1));
  load(small.set(0).tensors(), folder.path() / "file");
  EXPECT_TRUE(small.is(5));
}

}  // namespace
}  // namespace tidemill::testing

#include <gtest/gtest.h>

#include <thread>

#include "base/fail.h"
#include "engine/host_access.h"
#include "engine/make_optimizer.h"
#include "support/saved_state.h"
#include "support/temp_folder.h"

namespace tidemill::engine {
namespace {

using Values = std::vector<std::vector<uint32_t>>;

// Finite and small, as float32 and as pairs of bfloat16. It depends only on the position and the seed.
void fill_with_noise(Bytes bytes, uint64_t offset, uint32_t seed) {
  auto* words = reinterpret_cast<uint32_t*>(bytes.data());
  for (size_t i = 0; i < bytes.size() / 4; ++i) {
    words[i] = (uint32_t(offset / 4 + i + seed * 7919) * 2654435761U & 0x80FF80FF) | 0x3C003C00;
  }
}

// Decay ends, and the frozen weights begin, inside a segment.
class Model {
 public:
  explicit Model(StateOptions state, bool streaming = false) {
    if (!state.tiers.empty()) state.folders = {folder_.path() / "a", folder_.path() / "b"};
    const std::vector<Parameter> layer = {
        {{270, 2000}}, {{701}}, {{50, 9}, false}, {{33}, false, DType::kFloat16}};
    const std::optional<double> clip = streaming ? std::nullopt : std::optional(1.0);
    optimizer = make_optimizer({layer}, state, {{.weight_decay = 0.1}, clip, streaming, 2});
    for (size_t i = 0; i < layer.size(); ++i) {
      const auto add = [&](Plane plane) { tensors_.push_back(optimizer->blocks()[0]->tensor(i, plane)); };
      add(Plane::kMaster);
      std::vector<uint32_t> start(layer[i].elements());
      fill_with_noise(std::as_writable_bytes(std::span(start)), 0, 0);
      write_host_tensor(tensors_.back(), {start.data(), DType::kFloat32, layer[i].shape});
      if (layer[i].trainable) std::ranges::for_each(std::array{Plane::kExpAvg, Plane::kExpAvgSq}, add);
    }
  }

  double step(uint32_t seed) const {
    optimizer->begin(0.01);
    if (optimizer->gradient_on_disk(0)) {
      optimizer->land_on_disk(0, [&](uint64_t offset, Bytes to) {
        fill_with_noise(to, offset, seed);
        return nullptr;
      });
    } else {
      fill_with_noise(optimizer->gradient(0), 0, seed);
      optimizer->land(0, nullptr);
    }
    return optimizer->finish().grad_norm;
  }

  Values values() const {
    Values all;
    for (const snapshot::HostTensor& tensor : tensors_) {
      all.emplace_back(Parameter{tensor.view.shape}.elements());
      read_host_tensor(tensor, {all.back().data(), DType::kFloat32, tensor.view.shape});
    }
    return all;
  }

  std::shared_ptr<snapshot::Save> save(testing::Saves& run) const {
    snapshot::Request request;
    for (size_t i = 0; i < tensors_.size(); ++i)
      request.sources.push_back({std::to_string(i), {tensors_[i], {}}, false, {}});
    return run.start(1, std::move(request));
  }

  void restore(testing::Saves& run, const std::string& path) const {
    snapshot::RestoreRequest request;
    for (size_t i = 0; i < tensors_.size(); ++i)
      request.targets.push_back({std::to_string(i), {tensors_[i], {}}, {}});
    optimizer->begin_overwrite();
    snapshot::restore(*store::Reader::open_folder(run.storage, path), request);
    optimizer->end_overwrite(1);
  }

  uint64_t file_bytes() const {
    return offload::state_file_bytes(folder_.path() / "a") + offload::state_file_bytes(folder_.path() / "b");
  }

  std::shared_ptr<Optimizer> optimizer;

 private:
  testing::TempFolder folder_;
  std::vector<snapshot::HostTensor> tensors_;
};

testing::Saves uncompressed_saves() {
  return testing::Saves(std::make_shared<testing::MemoryStorage>(), store::keep_all(),
                        {.codec = {Codec::kNone}, .staging_bytes = 64 << 20, .threads = 3});
}

TEST(DiskUpdate, GivesTheBitsOfAnUpdateInMemory) {
  for (const auto& [bfloat16, streaming, tier] :
       {std::tuple(false, false, 4), {false, true, 1}, {true, false, 3}, {true, true, 4}}) {
    const Model in_memory({bfloat16}, streaming);
    const Model on_disk({.bfloat16 = bfloat16, .tiers = {tier}}, streaming);
    for (const uint32_t seed : {1, 2}) EXPECT_EQ(on_disk.step(seed), in_memory.step(seed));
    on_disk.optimizer->wait_for_all();
    EXPECT_GT(on_disk.optimizer->disk_traffic().read, 8 * 540'000);
    EXPECT_TRUE(on_disk.values() == in_memory.values()) << bfloat16 << streaming << tier;
  }
}

// The upper halves are in memory, and the rest is on disk.
TEST(DiskUpdate, GoesToSpareSpaceWhileASaveIsStuckAndThenGivesItBack) {
  const Model model({.bfloat16 = true, .tiers = {2}});
  if (std::filesystem::space(std::filesystem::temp_directory_path()).available < uint64_t{2} << 30) {
    GTEST_SKIP() << "there is no space to spare";
  }
  const uint64_t reserved = model.file_bytes();
  testing::Saves run = uncompressed_saves();
  testing::Gate gate(*run.storage, "create");
  model.step(1);
  const auto save = model.save(run);
  const Values saved = model.values();
  model.step(2);
  model.step(3);
  const Values later = model.values();
  EXPECT_GT(model.file_bytes(), reserved);
  EXPECT_EQ(run.snapshotter.staging_allocated(), 0);
  gate.open();
  model.restore(run, save->result());
  EXPECT_TRUE(model.values() == saved);
  EXPECT_EQ(model.file_bytes(), reserved);
  model.step(2);
  model.step(3);
  EXPECT_TRUE(model.values() == later);
}

TEST(DiskUpdate, WaitsForASaveWhenThereIsNoSpaceToSpare) {
  for (const int tier : {1, 4}) {
    const Model model({.tiers = {tier}, .most_spare_bytes = 0});
    const uint64_t reserved = model.file_bytes();
    testing::Saves run = uncompressed_saves();
    testing::Gate gate(*run.storage, "create");
    model.step(1);
    const Values saved = model.values();
    const auto save = model.save(run);
    model.step(2);
    std::this_thread::sleep_for(std::chrono::milliseconds(30));  // Time for a wrong update to do its harm.
    EXPECT_EQ(model.file_bytes(), reserved);
    gate.open();
    EXPECT_FALSE(model.values() == saved);
    model.restore(run, save->result());
    EXPECT_TRUE(model.values() == saved);
  }
}

TEST(DiskUpdate, GoesOnWhenTheSaveThatItWaitsForFails) {
  const Model model({.tiers = {1}, .most_spare_bytes = 0});
  testing::Saves run = uncompressed_saves();
  std::promise<void> stepped;
  run.storage->before = [go = stepped.get_future().share()](std::string_view operation) {
    if (operation != "create") return;
    go.wait();
    fail("the checkpoint's disk is full");
  };
  const auto save = model.save(run);
  model.step(1);
  stepped.set_value();
  EXPECT_THROW(save->result(), Error);
  model.optimizer->wait_for_all();
  EXPECT_FALSE(model.optimizer->torn());
}

}  // namespace
}  // namespace tidemill::engine

// A small training state whose values tell which step it is, and a folder of its checkpoints.
#pragma once

#include <gtest/gtest.h>

#include <future>

#include "snapshot/named_tensors.h"
#include "snapshot/snapshotter.h"
#include "store/fallback.h"
#include "support/memory_storage.h"

namespace tidemill::testing {

struct State {
  explicit State(int64_t rows = 4, int64_t cols = 9) : shape{rows, cols}, weights(rows * cols), counter(1) {}

  // Floats near 1 with noisy mantissas, so that they compress a little.
  State& set(int64_t step) {
    auto noise = static_cast<uint32_t>(step);
    for (uint32_t& bits : weights) bits = 0x3F800000U | ((noise = noise * 1664525U + 1013904223U) >> 9);
    counter[0] = step;
    return *this;
  }

  bool is(int64_t step) const {
    return counter[0] == step && weights == State(shape[0], shape[1]).set(step).weights;
  }

  Tensors tensors(DeviceIndex device = kHost) {
    return {{"weights", {weights.data(), DType::kFloat32, shape, device}},
            {"counter", {counter.data(), DType::kInt64, {}, device}}};
  }

  Shape shape;
  std::vector<uint32_t> weights;
  std::vector<int64_t> counter;
};

struct Saves {
  explicit Saves(std::shared_ptr<MemoryStorage> given = std::make_shared<MemoryStorage>(),
                 store::Retention retention = store::keep_all(),
                 const snapshot::SnapshotOptions& options = {.staging_bytes = 0})
      : storage(std::move(given)),
        folder(std::make_shared<store::Folder>(storage, "run")),
        retention(std::move(retention)),
        snapshotter(options) {}

  // Makes "run" a Trainer's output folder. Like a Trainer, it takes the folder over before it reads.
  void as_trainer() {
    folder = std::make_shared<store::Folder>(store::commit_for_trainer(storage, "run"));
    attachments = {std::make_shared<store::Attachment>(store::Attachment{"trainer_state.json", "state"}),
                   std::make_shared<store::Attachment>(store::Attachment{"templates/a.jinja", "template"})};
    folder->lock();
  }

  std::shared_ptr<snapshot::Save> start(int64_t step, snapshot::Request request,
                                        std::shared_ptr<store::Group> group = nullptr) {
    return snapshotter.save(
        std::move(request),
        store::checkpoint_sink(folder, step, retention, std::move(group), {attachments, metric, upkeep}));
  }

  std::string save(int64_t step) {
    State state;
    return start(step, snapshot::lazy_request(state.set(step).tensors()))->result();
  }

  // The newest good step, with its values checked, or -1 if there is none.
  int64_t restore(State state = State()) const {
    store::Fallback fallback(*folder);
    while (const auto checkpoint = fallback.next()) {
      try {
        snapshot::restore(*store::Reader::open_folder(storage, checkpoint->path),
                          snapshot::restore_request(state.tensors()), {.threads = 2});
        EXPECT_TRUE(state.is(checkpoint->step));
        return checkpoint->step;
      } catch (const CorruptionError& error) {
        fallback.damaged(error.what());
      } catch (const store::Gone& error) {
        fallback.gone(error.what());
      }
    }
    return -1;
  }

  std::shared_ptr<MemoryStorage> storage;
  std::shared_ptr<store::Folder> folder;
  store::Retention retention;
  store::Attachments attachments;
  std::optional<double> metric;
  std::shared_ptr<store::Upkeep> upkeep;
  snapshot::Snapshotter snapshotter;
};

// Holds a storage's operations of one kind until opened.
class Gate {
 public:
  Gate(MemoryStorage& storage, std::string_view held) {
    storage.before = [held, opened = promise_.get_future().share()](std::string_view operation) {
      if (operation == held) opened.wait();
    };
  }
  void open() { promise_.set_value(); }

 private:
  std::promise<void> promise_;
};

}  // namespace tidemill::testing

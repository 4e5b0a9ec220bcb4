#include "tidemill/checkpointer.h"

#include <deque>

#include "base/fail.h"
#include "snapshot/named_tensors.h"
#include "snapshot/snapshotter.h"
#include "snapshot/warnings.h"
#include "store/fallback.h"

namespace tidemill {

struct Checkpointer::State {
  State(const std::filesystem::path& path, CheckpointerOptions given)
      : options(std::move(given)),
        folder(std::make_shared<store::Folder>(store::local_storage(), absolute(path))),
        retention(store::either(store::keep_newest(options.keep), store::keep_every(options.keep_every))),
        snapshotter({.codec = options.codec, .staging_bytes = options.staging_bytes}) {}

  void warn(const std::vector<std::string>& messages) const {
    if (!options.warn) return snapshot::print_warnings(messages);
    for (const std::string& message : messages) options.warn(message);
  }

  // Takes the results of the saves that have ended, or with `all` waits for every one.
  void collect(bool all) {
    while (!pending.empty() && (all || pending.front()->wait_for(0))) {
      const std::shared_ptr<snapshot::Save> save = pending.front();
      pending.pop_front();
      try {
        save->result();
      } catch (const std::exception&) {
        // The caller may free the tensors as the exception passes.
        for (const auto& later : pending) later->fence();
        throw;
      }
      last = save->stats();
      warn(folder->take_warnings());
      warn(snapshotter.take_warnings());
    }
  }

  CheckpointerOptions options;
  std::shared_ptr<store::Folder> folder;
  store::Retention retention;
  snapshot::Snapshotter snapshotter;
  std::deque<std::shared_ptr<snapshot::Save>> pending;
  SaveStats last;
};

Checkpointer::Checkpointer(const std::filesystem::path& folder, CheckpointerOptions options)
    : state_(std::make_unique<State>(folder, std::move(options))) {}

Checkpointer::~Checkpointer() {
  while (!state_->pending.empty()) {
    try {
      state_->collect(true);
    } catch (const std::exception& error) {
      state_->warn({formatted("a checkpoint was not saved: {}", error.what())});
    }
  }
}

void Checkpointer::save(int64_t step, const Tensors& state) {
  state_->collect(false);
  state_->folder->lock();
  state_->pending.push_back(state_->snapshotter.save(
      snapshot::lazy_request(state), store::checkpoint_sink(state_->folder, step, state_->retention)));
}

void Checkpointer::fence() {
  for (const auto& save : state_->pending) save->fence();
}

SaveStats Checkpointer::wait() {
  state_->collect(true);
  return state_->last;
}

std::optional<int64_t> Checkpointer::restore(const Tensors& state) {
  wait();
  store::Folder& folder = *state_->folder;
  store::Fallback candidates(folder);
  while (const std::optional<store::Checkpoint> checkpoint = candidates.next()) {
    try {
      const auto reader = store::Reader::open_folder(folder.storage(), checkpoint->path);
      state_->warn(snapshot::restore(*reader, snapshot::restore_request(state)));
      return checkpoint->step;
    } catch (const CorruptionError& error) {
      candidates.damaged(error.what());
      state_->warn(folder.take_warnings());
    } catch (const store::Gone& error) {
      candidates.gone(error.what());
    } catch (const store::Unreadable&) {
      folder.note_unreadable(checkpoint->path);
      throw;
    }
  }
  return std::nullopt;
}

std::vector<int64_t> Checkpointer::steps() {
  wait();
  return state_->folder->steps();
}

}  // namespace tidemill

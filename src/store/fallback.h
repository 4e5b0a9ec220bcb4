// The order in which a restore tries a folder's checkpoints: newest first, going back only past proven
// damage. The folder outlives it, and may have a writer in another process meanwhile.
#pragma once

#include <optional>
#include <set>
#include <string>

#include "store/folder.h"

namespace tidemill::store {

class Fallback {
 public:
  // With a step, only copies of that step are tried.
  explicit Fallback(Folder& folder, std::optional<int64_t> step = std::nullopt)
      : folder_(folder), step_(step) {}

  // Empty only if the folder has no checkpoint and no step was asked for. Throws CorruptionError once every
  // one has proved damaged, so that a run never starts from scratch by mistake.
  std::optional<Checkpoint> next();

  // About the checkpoint that `next` gave last. Leaves a warning with the folder.
  void damaged(const std::string& cause);

 private:
  Folder& folder_;
  std::optional<int64_t> step_;
  Checkpoint current_;
  std::set<std::string> tried_;
  std::string first_cause_;
};

}  // namespace tidemill::store

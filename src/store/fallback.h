// The order in which a reader tries a folder's checkpoints: newest first, going back only past proven damage,
// and starting again whenever the folder's writer removes the one being read. The folder outlives it.
#pragma once

#include <chrono>
#include <optional>
#include <set>
#include <string>

#include "store/folder.h"

namespace tidemill::store {

// How long a reader goes on when what it reads keeps being removed or replaced.
class Patience {
 public:
  // Counts one such attempt, and throws once there is no point in another.
  void spend(const std::string& cause);

 private:
  size_t attempts_ = 0;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

class Fallback {
 public:
  // With a step, only copies of that step are tried.
  explicit Fallback(Folder& folder, std::optional<int64_t> step = std::nullopt)
      : folder_(folder), step_(step) {}

  // Empty only if the folder has no checkpoint and no step was asked for. Throws CorruptionError once every
  // one has proved damaged, so that a run never starts from scratch by mistake.
  std::optional<Checkpoint> next();
  // The two halves of `next`, for a reader that has another folder to try.
  std::optional<Checkpoint> find();
  void explain_absence() const;
  bool has_met_damage() const { return !first_cause_.empty(); }

  // Reading the checkpoint that `next` gave last threw CorruptionError. Leaves a warning with the folder.
  void damaged(const std::string& cause);
  // It threw Gone.
  void gone(const std::string& cause);

 private:
  Folder& folder_;
  std::optional<int64_t> step_;
  std::optional<CommitStrategy::Scan> left_;
  Checkpoint current_;
  std::set<std::string> damaged_;
  std::string first_cause_;
  bool lost_one_ = false;
  Patience patience_;
};

}  // namespace tidemill::store

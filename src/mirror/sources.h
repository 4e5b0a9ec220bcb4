// Reading from a folder and its mirror as if they were one. One thread at a time; the Mirror outlives these.
// `proceed` is called while waiting for the mirror, and may throw. Warnings are left with the local folder.
#pragma once

#include "mirror/mirror.h"
#include "store/fallback.h"

namespace tidemill::mirror {

// The good checkpoints of both, oldest first. Throws if the folder has none and the mirror is unreachable.
std::vector<Held> good_in_both(Mirror& mirror, const std::function<void()>& proceed = nullptr);

// As store::Fallback, over both: the newest first, and the local copy before the mirror's.
class Sources {
 public:
  Sources(Mirror& mirror, std::optional<int64_t> step, std::function<void()> proceed = nullptr);

  // Also throws if there is none in the folder and the mirror is unreachable, or if they hold different runs.
  std::optional<store::Checkpoint> next();
  void damaged(const std::string& cause);
  void gone(const std::string& cause);
  // Whether the last that `next` gave is the mirror's.
  bool is_mirrored() const { return current_ == &remote_; }
  // It has been read. The saves that follow go on from a restore, and perhaps from what was only loaded.
  void accept(bool is_restore);

 private:
  struct Side {
    store::Fallback fallback;
    std::optional<store::Checkpoint> candidate = {};
  };

  void ask();
  bool mirror_may_be_better(const Relation& relation) const;

  Mirror& mirror_;
  const std::optional<int64_t> step_;
  const std::function<void()> proceed_;
  store::Folder remote_folder_;
  Side local_;
  Side remote_;
  Side* current_ = &local_;
  bool asked_ = false;
  Holdings here_;
  std::optional<Holdings> there_;
  std::string unreachable_;  // Why, if it is.
};

}  // namespace tidemill::mirror

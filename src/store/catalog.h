// What a folder's writer knows to be in it, so that a save need not list thousands of checkpoints again.
// The strategy outlives it. One thread at a time.
#pragma once

#include <optional>

#include "store/commit.h"

namespace tidemill::store {

class Catalog {
 public:
  explicit Catalog(const CommitStrategy& strategy) : strategy_(strategy) {}

  // Lists the folder if somebody else has changed it. An object store cannot tell, so it also does so as
  // often as a fixed budget for each call allows: every time, unless the folder is large.
  CommitStrategy::Scan& current();

  // Runs an action that changes the folder. If it throws, all is forgotten.
  template <typename Action>
  void change(const Action& action) {
    const bool was_valid = is_valid();
    forget();
    action();
    if (was_valid) stamp_ = stamp();
  }

  // It is the newest, and takes the place of any with the same path.
  void add(Checkpoint checkpoint);
  void remove(const std::string& path);
  void forget() { stamp_.reset(); }

 private:
  uint64_t stamp() const { return strategy_.storage()->stamp(strategy_.path()); }
  bool is_valid() const { return stamp_ && *stamp_ == stamp(); }

  const CommitStrategy& strategy_;
  CommitStrategy::Scan scan_;
  std::optional<uint64_t> stamp_;
  size_t budget_ = 0;
};

}  // namespace tidemill::store

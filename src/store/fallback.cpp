#include "store/fallback.h"

#include <algorithm>

#include "base/fail.h"

namespace tidemill::store {

std::optional<Checkpoint> Fallback::next() {
  const std::vector<Checkpoint> checkpoints = folder_.list();
  for (auto it = checkpoints.rbegin(); it != checkpoints.rend(); ++it) {
    if ((!step_ || it->step == *step_) && tried_.insert(it->path).second) return current_ = *it;
  }
  if (!first_cause_.empty()) {
    fail<CorruptionError>("{} holds no good checkpoint{}: {}", folder_.path(),
                          step_ ? formatted(" of step {}", *step_) : "", first_cause_);
  }
  if (step_) fail("{} holds no checkpoint of step {}", folder_.path(), *step_);
  if (!tried_.empty()) fail("the checkpoints in {} were removed while they were being read", folder_.path());
  return std::nullopt;
}

void Fallback::damaged(const std::string& cause) {
  // Files that are missing because the writer has just pruned the checkpoint are no damage.
  const std::vector<Checkpoint> now = folder_.list();
  if (std::none_of(now.begin(), now.end(),
                   [&](const Checkpoint& each) { return each.path == current_.path; }))
    return;
  if (first_cause_.empty()) first_cause_ = cause;
  folder_.note_damaged(current_.path, cause);
  folder_.warn(formatted("passing over the damaged checkpoint of step {}: {}", current_.step, cause));
}

}  // namespace tidemill::store

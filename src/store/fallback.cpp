#include "store/fallback.h"

#include "base/fail.h"

namespace tidemill::store {

void Patience::spend(const std::string& cause) {
  if (++attempts_ < 5 || std::chrono::steady_clock::now() - start_ < std::chrono::minutes(1)) return;
  fail("{}, as in {} attempts before; its writer is faster than this reader, so let it keep more checkpoints",
       cause, attempts_ - 1);
}

std::optional<Checkpoint> Fallback::next() {
  std::optional<Checkpoint> found = find();
  if (!found) explain_absence();
  return found;
}

std::optional<Checkpoint> Fallback::find() {
  if (!left_) left_ = folder_.scan();
  const auto wanted = [&](const Checkpoint& each) {
    return (!step_ || each.step == *step_) && !damaged_.contains(each.path);
  };
  if (std::optional<Checkpoint> found = folder_.take_newest(*left_, wanted)) return current_ = *found;
  return std::nullopt;
}

void Fallback::explain_absence() const {
  if (!first_cause_.empty()) {
    fail<CorruptionError>("{} holds no good checkpoint{}: {}", folder_.path(),
                          step_ ? formatted(" of step {}", *step_) : "", first_cause_);
  }
  if (step_) {
    fail("{} holds no checkpoint of step {}: it {}; `tidemill inspect` lists the steps", folder_.path(),
         *step_, lost_one_ ? "was pruned while it was being read" : "has been pruned, or was never saved");
  }
  if (lost_one_) fail("the checkpoints in {} were removed while they were being read", folder_.path());
}

void Fallback::damaged(const std::string& cause) {
  if (!is_committed(folder_.health(current_.path))) return gone(cause);
  if (first_cause_.empty()) first_cause_ = cause;
  damaged_.insert(current_.path);
  folder_.note_damaged(current_.path, cause);
  folder_.warn(formatted("passing over the damaged checkpoint of step {}: {}", current_.step, cause));
}

void Fallback::gone(const std::string& cause) {
  patience_.spend(cause);
  lost_one_ = true;
  left_.reset();
}

}  // namespace tidemill::store

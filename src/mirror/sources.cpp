#include "mirror/sources.h"

#include "store/reader.h"

namespace tidemill::mirror {
namespace {

[[noreturn]] void fail_unreachable(Mirror& mirror, std::optional<int64_t> step, const std::string& cause) {
  fail(
      "{} holds no good checkpoint{}, and its mirror {} cannot be reached: {}. Try again when it is back, or "
      "leave `mirror` out to go on without it",
      mirror.local().path(), step ? formatted(" of step {}", *step) : "", mirror.path(), cause);
}

void warn_unreachable(Mirror& mirror, const std::string& cause) {
  mirror.local().warn(formatted("only {} is used, although its mirror {} may hold newer checkpoints: {}",
                                mirror.local().path(), mirror.path(), cause));
}

bool is_left_behind(const store::Folder& folder, const store::Checkpoint& checkpoint) {
  const std::vector<std::string> runs = list_runs(folder);
  return !runs.empty() && read_lineage(folder, runs.front()).has_left(checkpoint.sequence);
}

}  // namespace

std::vector<Held> good_in_both(Mirror& mirror, const std::function<void()>& proceed) {
  std::optional<Holdings> remote;
  std::string unreachable;
  try {
    remote = mirror.glance(proceed);
  } catch (const Error& error) {
    unreachable = error.what();
  }
  const Holdings local = view_local(mirror.local());
  if (!remote && local.newest_good() == nullptr) fail_unreachable(mirror, std::nullopt, unreachable);
  if (!remote) warn_unreachable(mirror, unreachable);
  if (!remote || are_unrelated(local, *remote)) remote.emplace();
  return Relation(local, *remote).merged();
}

Sources::Sources(Mirror& mirror, std::optional<int64_t> step, std::function<void()> proceed)
    : mirror_(mirror),
      step_(step),
      proceed_(std::move(proceed)),
      remote_folder_(mirror.storage(), mirror.path()),
      local_{store::Fallback(mirror.local(), step)},
      remote_{store::Fallback(remote_folder_, step)} {}

void Sources::ask() {
  asked_ = true;
  here_ = view_local(mirror_.local());
  try {
    there_ = mirror_.ask(proceed_);
  } catch (const Error& error) {
    unreachable_ = error.what();
    if (local_.candidate) warn_unreachable(mirror_, unreachable_);
    return;
  }
  if (are_unrelated(here_, *there_)) {
    fail(
        "{} and its mirror {} hold different runs, up to steps {} and {}; give an empty folder to go on with "
        "the mirror's run, or another mirror to go on with the folder's",
        mirror_.local().path(), mirror_.path(), here_.all.back().step, there_->all.back().step);
  }
  if (step_ || !Relation(here_, *there_).is_fork()) return;
  mirror_.local().warn(formatted(
      "{} and its mirror {} have gone on separately, to steps {} and {}; the higher step is taken",
      mirror_.local().path(), mirror_.path(), here_.newest_good()->step, there_->newest_good()->step));
}

bool Sources::mirror_may_be_better(const Relation& relation) const {
  if (!there_) return false;
  return !local_.candidate || std::ranges::any_of(there_->all, [&](const Held& each) {
    return (!step_ || each.step == *step_) && relation.prefers(each, *local_.candidate);
  });
}

std::optional<store::Checkpoint> Sources::next() {
  if (!local_.candidate) local_.candidate = local_.fallback.find();
  // A run that has saved has the newest checkpoint itself.
  const Mirror::Standing standing = mirror_.standing();
  const bool is_ahead = standing.has_saved && !standing.is_refused;
  if (!asked_ && (!is_ahead || !local_.candidate || local_.fallback.has_met_damage() ||
                  is_left_behind(mirror_.local(), *local_.candidate))) {
    ask();
  }

  current_ = &local_;
  if (there_) {
    const Relation relation(here_, *there_);
    if (!remote_.candidate && mirror_may_be_better(relation)) remote_.candidate = remote_.fallback.find();
    if (remote_.candidate && (!local_.candidate || relation.prefers(*remote_.candidate, *local_.candidate)))
      current_ = &remote_;
  }
  if (current_->candidate) return current_->candidate;

  if (local_.fallback.has_met_damage() && there_) local_.fallback.explain_absence();
  if (!there_) fail_unreachable(mirror_, step_, unreachable_);
  if (remote_.fallback.has_met_damage() || !step_) remote_.fallback.explain_absence();
  if (step_) {
    fail("neither {} nor its mirror {} holds a checkpoint of step {}: it has been pruned, or was never saved",
         mirror_.local().path(), mirror_.path(), *step_);
  }
  local_.fallback.explain_absence();
  return std::nullopt;
}

void Sources::damaged(const std::string& cause) {
  const std::optional<store::Checkpoint> tried = std::exchange(current_->candidate, std::nullopt);
  current_->fallback.damaged(cause);
  for (std::string& warning : remote_folder_.take_warnings()) {
    if (tried) mirror_.note_damaged(tried->path, cause);
    mirror_.local().warn(std::move(warning));
  }
}

void Sources::gone(const std::string& cause) {
  current_->candidate.reset();
  current_->fallback.gone(cause);
}

// Adopting lets later saves prune what only the mirror has, so a mere look at a checkpoint must not do it.
void Sources::accept(bool is_restore) {
  if (!there_) return;
  mirror_.local().order_after(there_->last_sequence);
  const Held* newest = there_->newest_good();
  const Relation relation(here_, *there_);
  if (newest == nullptr || !current_->candidate ||
      (relation.knows_the_mirror() && here_.has_reached_its_anchor()))
    return;
  const Mirror::Standing standing = mirror_.standing();
  if (!is_restore && standing.has_saved) return;
  const bool is_its_newest = is_mirrored() && (!step_ || current_->candidate->path == newest->path);
  // Without a step, a local one that the mirror has too is read only if the newer ones there are damaged.
  const Held* ours = here_.find(store::name_of(current_->candidate->path));
  const bool is_its_fallback = !step_ && ours != nullptr && there_->twin(*ours) != nullptr;
  const bool is_rollback = is_restore && step_ && !standing.is_refused;
  if (is_its_newest || is_its_fallback || is_rollback) mirror_.adopt(relation.adoption());
}

}  // namespace tidemill::mirror

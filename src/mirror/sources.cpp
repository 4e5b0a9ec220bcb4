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

}  // namespace

std::vector<Held> good_in_both(Mirror& mirror, const std::function<void()>& proceed) {
  std::optional<Holdings> remote = mirror.last_seen();
  std::string unreachable;
  try {
    if (!remote) remote = mirror.ask(false, proceed);
  } catch (const Error& error) {
    unreachable = error.what();
  }
  const Holdings local = survey(mirror.local());
  if (!remote && local.newest_good() == nullptr) fail_unreachable(mirror, std::nullopt, unreachable);
  if (!remote) warn_unreachable(mirror, unreachable);
  return merged(local, remote && !are_unrelated(local, *remote) ? *remote : Holdings());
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
  const Holdings local = survey(mirror_.local());
  try {
    there_ = mirror_.ask(true, proceed_);
    if (are_unrelated(local, *there_)) there_ = mirror_.ask(false, proceed_);
  } catch (const Error& error) {
    there_.reset();
    unreachable_ = error.what();
    if (local_.candidate) warn_unreachable(mirror_, unreachable_);
    return;
  }
  if (!are_unrelated(local, *there_)) return;
  fail(
      "{} and its mirror {} hold different runs, up to steps {} and {}; give an empty folder to go on with "
      "the "
      "mirror's run, or another mirror to go on with the folder's",
      mirror_.local().path(), mirror_.path(), local.all.back().step, there_->all.back().step);
}

bool Sources::mirror_may_be_better() const {
  return there_ && std::ranges::any_of(there_->all, [&](const Held& each) {
           return !local_.candidate ||
                  ((!step_ || each.step == *step_) && committed_before(*local_.candidate, each));
         });
}

std::optional<store::Checkpoint> Sources::next() {
  if (!local_.candidate) local_.candidate = local_.fallback.find();
  if (!asked_ && (!mirror_.is_ahead() || !local_.candidate || local_.fallback.has_met_damage())) ask();
  if (!remote_.candidate && mirror_may_be_better()) remote_.candidate = remote_.fallback.find();

  const bool is_better =
      remote_.candidate && (!local_.candidate || committed_before(*local_.candidate, *remote_.candidate));
  current_ = is_better ? &remote_ : &local_;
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

void Sources::accept() {
  if (there_) mirror_.adopt(*there_);
}

}  // namespace tidemill::mirror

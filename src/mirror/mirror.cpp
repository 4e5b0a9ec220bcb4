#include "mirror/mirror.h"

#include <fmt/ranges.h>

#include <array>

#include "store/names.h"

namespace tidemill::mirror {
namespace {

constexpr double kLongestRetrySeconds = 30;
constexpr double kPollSeconds = 0.05;
constexpr double kGlanceSeconds = 1;
constexpr auto kQuietAfterAGlance = std::chrono::minutes(1);

// The copy that is under way makes room for a newer checkpoint's.
class Superseded : public Error {
 public:
  using Error::Error;
};

auto in_seconds(double seconds) {
  return std::chrono::steady_clock::now() + std::chrono::duration<double>(seconds);
}

int64_t step_of(const std::string& path) {
  return store::number_after(store::name_of(path), "-step-");
}

bool is_ready(const std::shared_future<Holdings>& answer, double seconds = 0) {
  return answer.wait_until(in_seconds(seconds)) == std::future_status::ready;
}

}  // namespace

Mirror::Mirror(std::shared_ptr<store::Folder> local, std::shared_ptr<rewrite::Rewriter> rewriter,
               std::shared_ptr<store::Storage> storage, std::string path, MirrorOptions options)
    : local_(std::move(local)),
      rewriter_(std::move(rewriter)),
      storage_(std::move(storage)),
      watched_(std::make_shared<WatchedStorage>(storage_)),
      remote_(std::make_shared<store::Folder>(watched_, std::move(path))),
      options_(std::move(options)) {
  course_.retention = options_.retention;
}

Mirror::~Mirror() {
  stop(0);
  if (thread_.joinable()) thread_.join();
}

std::shared_ptr<void> Mirror::pause() {
  const MutexLock lock(mutex_);
  ++sinks_;
  return {this, [this, pauses = std::array{pace_->pause(), rewriting_pace_->pause()}](void*) mutable {
            pauses = {};
            const MutexLock lock(mutex_);
            --sinks_;
          }};
}

void Mirror::before_save() noexcept {
  try {
    start();
  } catch (const std::exception& error) {
    const MutexLock lock(mutex_);
    note_trouble(error.what(), false);
  }
}

void Mirror::start() {
  const MutexLock one_at_a_time(starting_);
  MutexLock lock(mutex_);
  if (stopped_ || (started_ && !adopted_)) return;
  std::optional<Lineage> lineage = adopted_;
  lock.unlock();
  const Holdings local = survey_local(*local_);
  // A run that begins from nothing is a new one, whatever mark an emptied folder still has.
  if (!lineage && local.all.empty()) lineage = Lineage{store::random_digits()};
  if (!lineage && !local.lineage.anchor.name.empty() && !local.has_reached_its_anchor())
    lineage = local.lineage;
  if (lineage) {
    lineage->anchor = {};  // Until a save has committed, the next run may still resume from an older one.
    write_lineage(*local_, *lineage, local.runs);
  }
  local_->order_after(lineage.value_or(local.lineage).since);  // The user may have deleted the newest.
  lock.lock();
  if (adopted_) after_next_save_ = std::exchange(adopted_, std::nullopt);
  if (started_) return;
  thread_ = std::thread([this] { work(); });
  started_ = running_ = true;
}

void Mirror::after_save(const std::string& path, const store::Retention& retention) noexcept {
  MutexLock lock(mutex_);
  if (const std::optional<Lineage> lineage = std::exchange(after_next_save_, std::nullopt)) {
    lock.unlock();
    try {
      write_lineage(*local_, *lineage, {});
    } catch (const std::exception& error) {
      local_->warn(
          formatted("the folder could not record that it goes on from its mirror: {}", error.what()));
    }
    lock.lock();
  }
  course_.retention = retention;
  owed_.push_back(path);
  course_.has_saved = true;
  wake();
}

void Mirror::catch_up() noexcept {
  before_save();
  const MutexLock lock(mutex_);
  wake();
}

void Mirror::wake() {
  if (!running_) return;
  if (!std::exchange(busy_, true)) watched_->restart_clock();
  ++course_.saves;
  judge_urgency();
  changed_.notify_all();
}

// The work waits while a save is written, but saves that follow one another without a gap must not starve it.
void Mirror::judge_urgency() {
  const bool urgent = waiters_ > 0 || course_.saves > saves_at_step_;
  pace_->set_urgent(urgent);
  rewriting_pace_->set_urgent(urgent);
}

void Mirror::work() {
  {
    Copier copier(local_, remote_, options_.rewriting,
                  {[this](const Holdings& remote) { surveyed(remote); },
                   [this](bool is_newest, double done) { proceed(is_newest, done); }});
    double retry_seconds = options_.first_retry_seconds;
    MutexLock lock(mutex_);
    while (!stopped_) {
      if (!busy_) {
        changed_.wait(mutex_);
        continue;
      }
      const Course course = course_;
      const uint64_t hurries = hurries_;
      saves_at_step_ = course.saves;
      step_began_calmly_ = course.reshapes;
      judge_urgency();
      lock.unlock();
      const std::optional<Copier::Next> next = attempt(copier, course);
      lock.lock();
      const auto is_unchanged = [&]() REQUIRES(mutex_) {
        return !stopped_ && course_.saves == course.saves && hurries_ == hurries;
      };
      if (!next) failed_hurry_ = hurries;
      if (next == Copier::Next::kNothing && course_.saves == course.saves) busy_ = false;
      changed_.notify_all();
      if (!next) {
        const auto deadline = in_seconds(retry_seconds);
        while (is_unchanged() && changed_.wait_until(mutex_, deadline)) {
        }
        retry_seconds = std::min(2 * retry_seconds, kLongestRetrySeconds);
      } else if (next == Copier::Next::kAfterRewriting) {
        while (is_unchanged() && !rewriter_->wait_for(0)) {
          changed_.wait_until(mutex_, in_seconds(kPollSeconds));
          watched_->restart_clock();
        }
      } else {
        retry_seconds = options_.first_retry_seconds;
      }
    }
  }
  remote_->unlock();
  const MutexLock lock(mutex_);
  running_ = false;
  changed_.notify_all();
}

// Empty if it failed.
std::optional<Copier::Next> Mirror::attempt(Copier& copier, Course course) {
  std::optional<Copier::Next> next;
  try {
    course.folder_is_being_rewritten = rewriter_ && !rewriter_->wait_for(0);
    note_skipped();
    next = copier.step(course, *rewriting_pace_);
  } catch (const Superseded&) {
    return Copier::Next::kMore;
  } catch (const std::exception& error) {
    remote_->take_warnings();  // They tell of the same trouble.
    const MutexLock lock(mutex_);
    const bool is_refusal = dynamic_cast<const Refused*>(&error) != nullptr;
    if (!stopped_) note_trouble(error.what(), is_refusal);
    return is_refusal ? std::optional(Copier::Next::kNothing) : std::nullopt;
  }
  const MutexLock lock(mutex_);
  for (const std::string& warning : remote_->take_warnings()) {
    if (!stopped_) warnings_.push_back(formatted("on the mirror, {}", warning));
  }
  if (next != Copier::Next::kMore) {
    trouble_.clear();
    warned_ = refused_ = false;
  }
  return next;
}

void Mirror::surveyed(const Holdings& remote) {
  const Holdings local = survey_local(*local_);
  const MutexLock lock(mutex_);
  std::erase_if(owed_, [&](const std::string& path) REQUIRES(mutex_) {
    const std::string_view name = store::name_of(path);
    const bool is_anchor = uint64_t(store::number_after(name, "")) == local.lineage.since;
    const Held* theirs = remote.find(is_anchor ? local.lineage.anchor.name : name);
    if (theirs == nullptr || !theirs->is_good()) return false;
    // One that has been pruned since cannot be compared, and is no longer owed either way.
    const Held* ours = local.find(name);
    if (ours != nullptr ? ours->summary.origin != theirs->summary.origin : refused_) return false;
    trouble_.clear();
    warned_ = refused_ = false;
    return true;
  });
  seen_ = remote;
  has_surveyed_ = true;
}

void Mirror::proceed(bool is_newest, double done) {
  pace_->proceed();
  watched_->restart_clock();  // Time spent paused is not the store's.
  const MutexLock lock(mutex_);
  if (course_.reshapes) return;
  const bool has_newer = course_.saves > saves_at_step_;
  if (is_newest ? has_newer && done < 0.5 : has_newer || step_began_calmly_)
    throw Superseded("a newer checkpoint goes first");
}

void Mirror::note_trouble(const std::string& cause, bool is_refusal) {
  trouble_ = cause;
  const bool is_news = !warned_ || is_refusal != refused_;
  warned_ = true;
  refused_ = is_refusal;
  if (!is_news) return;
  warnings_.push_back(formatted("checkpoints are not reaching the mirror {}: {}. They are safe in {}{}",
                                path(), cause, local_->path(),
                                is_refusal ? "" : ", and are copied once it works again"));
}

void Mirror::note_skipped() {
  MutexLock lock(mutex_);
  std::vector<std::string> gone = owed_;
  lock.unlock();
  std::erase_if(gone, [&](const std::string& path) { return is_committed(local_->summary(path).health); });
  lock.lock();
  for (const std::string& path : gone) std::erase(owed_, path);
  if (gone.empty() || refused_ || std::exchange(warned_of_skipping_, true)) return;
  warnings_.push_back(formatted(
      "the mirror {} is behind, so it skips the checkpoints that are pruned before their turn, such as "
      "step {}",
      path(), step_of(gone.front())));
}

std::shared_ptr<void> Mirror::hurry(bool last) {
  const MutexLock lock(mutex_);
  ++hurries_;
  ++waiters_;
  watched_->restart_clock();
  if (last && std::exchange(course_.reshapes, false)) rewriting_pace_->stop();
  judge_urgency();
  changed_.notify_all();
  return {this, [this](void*) {
            const MutexLock lock(mutex_);
            --waiters_;
            judge_urgency();
          }};
}

Mirror::Progress Mirror::wait_for(double seconds) {
  const auto deadline = in_seconds(seconds);
  const MutexLock lock(mutex_);
  while (busy_ && !stopped_) {
    if (failed_hurry_ == hurries_ && !trouble_.empty()) return Progress::kFailing;
    if (watched_->silence() > options_.timeout_seconds) return Progress::kFailing;
    if (std::chrono::steady_clock::now() >= deadline) return Progress::kWorking;
    changed_.wait_until(mutex_, std::min(deadline, in_seconds(kPollSeconds)));
  }
  return Progress::kDone;
}

bool Mirror::is_settled() {
  const MutexLock lock(mutex_);
  return sinks_ == 0 && !busy_ && owed_.empty();
}

std::string Mirror::shortfall() {
  if (const MutexLock lock(mutex_); !started_ && !course_.has_saved) return "";
  const Holdings local = survey_local(*local_);
  const MutexLock lock(mutex_);
  // While it refuses, the mirror's own checkpoints push none of these out.
  const Holdings remote = refused_ ? Holdings() : seen_;
  std::vector<Held> lacked = Relation(local, remote).lacking(course_.retention);
  if (refused_) std::erase_if(lacked, [&](const Held& each) REQUIRES(mutex_) { return seen_.twin(each); });
  std::set<int64_t> steps;
  for (const Held& each : lacked) steps.insert(each.step);
  // The last save counts even if it has proved damaged.
  if (!owed_.empty() && !local.all.empty() && owed_.back() == local.all.back().path &&
      !local.lineage.has_left(local.all.back().sequence))
    steps.insert(local.all.back().step);
  if (steps.empty()) return "";

  std::string cause = trouble_;
  if (cause.empty() && busy_) cause = formatted("it has not answered for {:.1f} s", watched_->silence());
  if (cause.empty()) cause = "it has another checkpoint in that place, or the local one cannot be read";
  return formatted("{} {} did not reach the mirror {}: {}", steps.size() == 1 ? "step" : "steps",
                   fmt::join(steps, ", "), path(), cause);
}

std::vector<std::string> Mirror::take_warnings() {
  const MutexLock lock(mutex_);
  if (busy_ && !stopped_ && !warned_ && watched_->silence() > options_.timeout_seconds)
    note_trouble(formatted("it has not answered for {:.1f} s", watched_->silence()), false);
  return std::exchange(warnings_, {});
}

bool Mirror::stop(double seconds) {
  watched_->stop();
  pace_->stop();
  rewriting_pace_->stop();
  const auto deadline = in_seconds(seconds);
  MutexLock lock(mutex_);
  stopped_ = true;
  for (const Question& question : questions_) question.storage->stop();
  changed_.notify_all();
  while (running_ && changed_.wait_until(mutex_, deadline)) {
  }
  if (running_) return false;
  const std::list<Question> questions = questions_;
  lock.unlock();
  return std::ranges::all_of(questions, [&](const Question& question) {
    return question.answer.wait_until(deadline) == std::future_status::ready;
  });
}

Holdings Mirror::ask_within(double seconds, const std::function<void()>& proceed) {
  const auto storage = std::make_shared<WatchedStorage>(storage_);
  const std::shared_future<Holdings> answer = std::async(std::launch::async, [storage, path = path()] {
    store::Folder folder(storage, path);
    Holdings found = survey_remote(folder);
    expect_newest_readable(folder, found);
    return found;
  });
  {
    // Kept here, because the last copy of such a future waits for its thread.
    const MutexLock lock(mutex_);
    questions_.remove_if([](const Question& each) { return is_ready(each.answer); });
    questions_.push_back({storage, answer});
  }
  try {
    while (!is_ready(answer, kPollSeconds)) {
      if (storage->silence() > seconds) fail("it has not answered for {:g} s", seconds);
      if (proceed) proceed();
    }
  } catch (...) {
    storage->stop();
    throw;
  }
  Holdings found = answer.get();
  const MutexLock lock(mutex_);
  for (Held& each : found.all) {
    if (damaged_.contains(each.path)) each.health = store::Health::kDamaged;
  }
  if (!has_surveyed_) seen_ = found;
  return found;
}

Holdings Mirror::glance(const std::function<void()>& proceed) {
  MutexLock lock(mutex_);
  const bool is_training = !stopped_ && (course_.has_saved || saves_elsewhere_);
  if (is_training && (course_.has_saved || std::chrono::steady_clock::now() < quiet_until_)) return seen_;
  lock.unlock();
  if (!is_training) return ask(proceed);
  // Another rank sees nothing unless it asks, but it asks briefly, and seldom when there is no answer.
  try {
    return ask_within(std::min(kGlanceSeconds, options_.timeout_seconds), proceed);
  } catch (const Error&) {
    const MutexLock again(mutex_);
    quiet_until_ = std::chrono::steady_clock::now() + kQuietAfterAGlance;
    return seen_;
  }
}

void Mirror::note_save_elsewhere() {
  const MutexLock lock(mutex_);
  saves_elsewhere_ = true;
}

Mirror::Standing Mirror::standing() {
  const MutexLock lock(mutex_);
  return {(course_.has_saved || saves_elsewhere_) && !stopped_, refused_};
}

void Mirror::adopt(Lineage lineage) {
  MutexLock lock(mutex_);
  adopted_ = std::move(lineage);
  const bool is_writer = started_;
  lock.unlock();
  if (is_writer) catch_up();
}

void Mirror::note_damaged(const std::string& path, const std::string& cause) {
  remote_->note_damaged(path, cause);
  const MutexLock lock(mutex_);
  damaged_.insert(path);
  wake();
}

}  // namespace tidemill::mirror

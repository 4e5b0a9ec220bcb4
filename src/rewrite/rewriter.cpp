#include "rewrite/rewriter.h"

#include "store/names.h"

namespace tidemill::rewrite {
namespace {

// Rewriting waits while a save is written. But the disk fills if thinning and pruning never get their turn,
// so it goes on regardless once more than this many such jobs are waiting.
constexpr int64_t kMostPutOff = 4;

}  // namespace

std::vector<Known> Rewriter::survey(const std::vector<store::Standing>& left) {
  // Before the folder is looked at, so that a job that ends meanwhile is seen one way or the other.
  std::map<std::string, Form> coming;
  std::map<std::string, Failures> failures;
  {
    const MutexLock lock(mutex_);
    for (const Job& job : jobs_) coming[job.checkpoint.name] = job.form;
    failures = failures_;
  }
  std::vector<Known> all;
  all.reserve(left.size());
  for (const store::Standing& standing : left) {
    const std::string name(store::name_of(standing.path));
    const auto job = coming.find(name);
    store::Summary summary = folder_->summary(standing.path);
    if (summary.has_strays && job == coming.end() && !standing.is_link) {
      folder_->settle(standing.path);
      summary = folder_->summary(standing.path);
    }
    Known& known = all.emplace_back();
    known.self = {name, summary.origin};
    known.keep = standing.keep;
    known.stuck = failures[name].count > 1;
    known.form = job != coming.end() ? job->second : Form{summary.base, summary.thinned};
    known.usable = summary.health == store::Health::kGood && !standing.is_link;
    for (const std::string& path : store::pinned_by(standing.path, summary.files)) {
      known.pinned_by.emplace_back(store::name_of(path));
    }
  }
  return all;
}

std::string Rewriter::plan(const std::vector<store::Standing>& left, const store::Retention& retention,
                           size_t ranks) {
  if (!is_shared() && std::ranges::none_of(left, &store::Standing::is_needed)) return "";
  std::vector<Job> jobs = rewrite::plan(survey(left), options_.differences);
  const MutexLock lock(mutex_);
  if (unsupported_) return "";
  retention_ = retention;
  std::vector<Job> chosen;
  for (Job& job : jobs) {
    if (job.optional && job.form.base && fruitless_.contains({job.checkpoint.name, job.form.base->name}))
      continue;
    if (const auto failed = failures_.find(job.checkpoint.name);
        failed != failures_.end() && failed->second.plans_to_miss > 0) {
      --failed->second.plans_to_miss;
      continue;
    }
    job.token = store::random_digits();
    job.ranks = ranks;
    chosen.push_back(std::move(job));
  }
  return encode_jobs(chosen);
}

void Rewriter::start(const std::string& plan) {
  const MutexLock lock(mutex_);
  if (stopped_) return;
  for (Job& job : decode_jobs(plan)) {
    device::WorkQueue& thread = thread_ ? *thread_ : thread_.emplace();
    jobs_.push_back(std::move(job));
    thread.push([this] { run_next(); });
  }
  judge_backlog();
}

void Rewriter::judge_backlog() {
  pace_->set_urgent(waiters_ > 0 || std::ranges::count(jobs_, false, &Job::optional) > kMostPutOff);
}

Outcome Rewriter::follow(const Job& job, bool skipped) {
  const std::optional<Job> previous = std::exchange(previous_, std::nullopt);
  if (skipped || (previous && !await_verdict(*previous, *folder_, options_, *pace_))) {
    decline_job(job, *folder_, options_, *pace_);
    return skipped ? Outcome::kEnded : Outcome::kUnanswered;
  }
  previous_ = job;
  return run_job(job, *folder_, options_, *pace_);
}

void Rewriter::run_next() {
  MutexLock lock(mutex_);
  const Job job = jobs_.front();
  const store::Retention retention = retention_;
  // The ranks answer one another even when there is no more to gain, or else they would wait.
  const bool pointless = (stopped_ || unsupported_) && job.ranks == 1;
  const bool skipped = skipped_ > 0;
  if (skipped) --skipped_;
  lock.unlock();
  Outcome outcome = Outcome::kEnded;
  try {
    if (options_.rank != 0) {
      outcome = follow(job, skipped);
    } else if (!skipped && !pointless) {
      outcome = run_job(job, *folder_, options_, *pace_);
      if (!job.optional) folder_->prune_between_saves(retention);  // Its old base may be free now.
    }
  } catch (const std::exception& error) {
    folder_->warn(formatted("{} stays as it is until the next save: {}", job.checkpoint.name, error.what()));
  }
  lock.lock();
  if (outcome == Outcome::kFruitless && job.form.base)
    fruitless_.emplace(job.checkpoint.name, job.form.base->name);
  unsupported_ = unsupported_ || outcome == Outcome::kUnsupported;
  if (outcome == Outcome::kFailed || outcome == Outcome::kUnanswered) {
    Failures& failures = failures_[job.checkpoint.name];
    failures.plans_to_miss = (size_t{1} << std::min<size_t>(failures.count++, 4)) - 1;
  } else if (!skipped) {
    failures_.erase(job.checkpoint.name);
  }
  jobs_.pop_front();
  // A rank may have gone, and `close` should not wait as long again for each job.
  if (outcome == Outcome::kUnanswered) skipped_ = jobs_.size();
  judge_backlog();
  changed_.notify_all();
}

bool Rewriter::wait_for(double seconds) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::duration<double>(seconds);
  const MutexLock lock(mutex_);
  ++waiters_;
  judge_backlog();
  while (!jobs_.empty() && changed_.wait_until(mutex_, deadline)) {
  }
  --waiters_;
  judge_backlog();
  return jobs_.empty();
}

void Rewriter::stop() {
  pace_->stop();
  const MutexLock lock(mutex_);
  stopped_ = true;
  while (!jobs_.empty()) changed_.wait(mutex_);
}

}  // namespace tidemill::rewrite

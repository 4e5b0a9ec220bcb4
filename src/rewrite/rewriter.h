// Rewrites a folder's older checkpoints on a thread of its own: as differences, thinned to their weights, or
// whole again when their base is to go. Rank 0 plans after each commit, and the save carries the jobs to the
// other ranks. Thread-safe. In a forked child it must be left alone, and not even destroyed.
#pragma once

#include <deque>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "base/mutex.h"
#include "device/work_queue.h"
#include "rewrite/run_job.h"
#include "store/sink.h"

namespace tidemill::rewrite {

class Rewriter : public store::Upkeep {
 public:
  Rewriter(std::shared_ptr<store::Folder> folder, RewriteOptions options)
      : folder_(std::move(folder)), options_(std::move(options)) {}
  ~Rewriter() override { stop(); }

  const RewriteOptions& options() const { return options_; }

  bool is_shared() const override { return options_.differences || options_.droppable; }
  std::shared_ptr<void> pause() override { return pace_->pause(); }
  std::string plan(const std::vector<store::Standing>& left, const store::Retention& retention,
                   size_t ranks) override;
  void start(const std::string& plan) override;

  // Whether every job has ended, within that many seconds. Pauses do not hold them up meanwhile.
  bool wait_for(double seconds);
  // Gives up the jobs that are left, and any later ones. Once it returns, nothing more is written.
  void stop();

 private:
  // A job that keeps failing is tried at ever fewer saves, down to one in 16.
  struct Failures {
    size_t count = 0;
    size_t plans_to_miss = 0;
  };

  std::vector<Known> survey(const std::vector<store::Standing>& left);
  void run_next();
  Outcome follow(const Job& job, bool skipped);
  void judge_backlog() REQUIRES(mutex_);

  const std::shared_ptr<store::Folder> folder_;
  const RewriteOptions options_;
  const std::shared_ptr<Pace> pace_ = std::make_shared<Pace>();
  std::optional<Job> previous_;  // The thread's own.

  Mutex mutex_;
  Condition changed_;
  std::deque<Job> jobs_ GUARDED_BY(mutex_);  // The first is running.
  store::Retention retention_ GUARDED_BY(mutex_);
  std::set<std::pair<std::string, std::string>> fruitless_ GUARDED_BY(mutex_);  // A name, and its base's.
  std::map<std::string, Failures> failures_ GUARDED_BY(mutex_);
  size_t skipped_ GUARDED_BY(mutex_) = 0;
  size_t waiters_ GUARDED_BY(mutex_) = 0;
  bool unsupported_ GUARDED_BY(mutex_) = false;
  bool stopped_ GUARDED_BY(mutex_) = false;
  std::optional<device::WorkQueue> thread_ GUARDED_BY(mutex_);  // Last, so that it ends first.
};

}  // namespace tidemill::rewrite

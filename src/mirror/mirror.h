// Keeps a second folder, on a slow or remote store, up to date with a Checkpointer's own. Only its own
// threads touch that store, so a store that hangs holds no caller for longer than the caller allows.
// Thread-safe. In a forked child it must be left alone, and not even destroyed. docs/mirrors.md has the
// rules.
#pragma once

#include <future>
#include <list>
#include <thread>

#include "mirror/copier.h"
#include "mirror/watched_storage.h"

namespace tidemill::mirror {

struct MirrorOptions {
  store::Retention retention = store::keep_all();  // Until the first save gives its own.
  rewrite::RewriteOptions rewriting = {};
  double timeout_seconds = 60;  // A store that is silent for this long counts as unreachable.
  double first_retry_seconds = 0.25;
};

class Mirror : public store::Follower {
 public:
  // `rewriter` is the folder's, or null. Nothing is read or written yet.
  Mirror(std::shared_ptr<store::Folder> local, std::shared_ptr<rewrite::Rewriter> rewriter,
         std::shared_ptr<store::Storage> storage, std::string path, MirrorOptions options);
  // Waits for its threads, however long that takes.
  ~Mirror() override;

  std::shared_ptr<void> pause() override;
  // From the first of these on, this is the mirror's writer, and copies whatever the mirror lacks.
  void before_save() noexcept override;
  void after_save(const std::string& path, const store::Retention& retention) noexcept override;
  void catch_up() noexcept;

  enum class Progress { kDone, kWorking, kFailing };
  // Begins a wait: a failed attempt is repeated now, and pauses no longer count while the result is held.
  // With `last`, the newest checkpoint goes before all else, and older ones are not rewritten any more.
  std::shared_ptr<void> hurry(bool last);
  // Waits up to `seconds`. Failing means that an attempt since `hurry` has failed, or that the store has been
  // silent for too long.
  Progress wait_for(double seconds);
  // Whether no save is on its way, and all that were made have arrived. It costs nothing.
  bool is_settled();
  // Names the steps that the mirror should have and is not known to have, and the cause. Empty if none.
  std::string shortfall();
  std::vector<std::string> take_warnings();

  // No operation on the store begins after this. Returns whether all have ended, within that many seconds.
  bool stop(double seconds);

  // For readers. What the mirror holds now; `proceed` is called while waiting. Throws if it is unreachable.
  Holdings ask(const std::function<void()>& proceed) { return ask_within(options_.timeout_seconds, proceed); }
  // Likewise, but once the run has saved it must not wait for the store, so this may be what was last seen.
  Holdings glance(const std::function<void()>& proceed);
  // For the other ranks of a group, which do not copy: the run has begun a save.
  void note_save_elsewhere();

  struct Standing {
    bool has_saved = false;  // And has not been stopped.
    bool is_refused = false;
  };
  Standing standing();
  // The run goes on from the mirror's newest checkpoint. The folder's writer records that with its next save.
  void adopt(Lineage lineage);
  void note_damaged(const std::string& path, const std::string& cause);

  store::Folder& local() const { return *local_; }
  const std::shared_ptr<store::Storage>& storage() const { return storage_; }
  const std::string& path() const { return remote_->path(); }

 private:
  struct Question {
    std::shared_ptr<WatchedStorage> storage;
    std::shared_future<Holdings> answer;
  };

  Holdings ask_within(double seconds, const std::function<void()>& proceed);
  void start();
  void wake() REQUIRES(mutex_);
  void judge_urgency() REQUIRES(mutex_);
  void work();
  std::optional<Copier::Next> attempt(Copier& copier, Course course);
  void surveyed(const Holdings& remote);
  void proceed(bool is_newest, double done);
  void note_trouble(const std::string& cause, bool is_refusal) REQUIRES(mutex_);
  void note_skipped();

  const std::shared_ptr<store::Folder> local_;
  const std::shared_ptr<rewrite::Rewriter> rewriter_;
  const std::shared_ptr<store::Storage> storage_;
  const std::shared_ptr<WatchedStorage> watched_;
  const std::shared_ptr<store::Folder> remote_;  // On `watched_`.
  const MirrorOptions options_;
  const std::shared_ptr<rewrite::Pace> pace_ = std::make_shared<rewrite::Pace>();
  // For rewrites on the mirror, which the last wait stops for good.
  const std::shared_ptr<rewrite::Pace> rewriting_pace_ = std::make_shared<rewrite::Pace>();

  Mutex starting_;  // Held during operations on the local folder, and taken before `mutex_`.
  Mutex mutex_;
  Condition changed_;
  Course course_ GUARDED_BY(mutex_);
  Holdings seen_ GUARDED_BY(mutex_);
  std::optional<Lineage> adopted_ GUARDED_BY(mutex_);          // Until the folder has recorded its run,
  std::optional<Lineage> after_next_save_ GUARDED_BY(mutex_);  // and then until it has recorded its anchor.
  std::chrono::steady_clock::time_point quiet_until_ GUARDED_BY(mutex_);  // For `glance`.
  std::vector<std::string> owed_ GUARDED_BY(mutex_);  // The paths of saves that have not arrived.
  std::string trouble_ GUARDED_BY(mutex_);            // Why the last attempt failed.
  std::vector<std::string> warnings_ GUARDED_BY(mutex_);
  std::set<std::string> damaged_ GUARDED_BY(mutex_);  // As restores have found.
  std::list<Question> questions_ GUARDED_BY(mutex_);
  uint64_t hurries_ GUARDED_BY(mutex_) = 0;
  uint64_t failed_hurry_ GUARDED_BY(mutex_) = 0;  // The value of `hurries_` when a failed attempt began.
  uint64_t saves_at_step_ GUARDED_BY(mutex_) = 0;
  size_t sinks_ GUARDED_BY(mutex_) = 0;
  size_t waiters_ GUARDED_BY(mutex_) = 0;
  bool saves_elsewhere_ GUARDED_BY(mutex_) = false;
  bool has_surveyed_ GUARDED_BY(mutex_) = false;
  bool started_ GUARDED_BY(mutex_) = false;
  bool step_began_calmly_ GUARDED_BY(mutex_) = false;  // Before the last wait.
  bool busy_ GUARDED_BY(mutex_) = false;
  bool refused_ GUARDED_BY(mutex_) = false;
  bool warned_ GUARDED_BY(mutex_) = false;  // Of this outage.
  bool warned_of_skipping_ GUARDED_BY(mutex_) = false;
  bool stopped_ GUARDED_BY(mutex_) = false;
  bool running_ GUARDED_BY(mutex_) = false;
  std::thread thread_;  // Set under `starting_`.
};

}  // namespace tidemill::mirror

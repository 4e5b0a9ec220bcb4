// A folder of checkpoints: its one writer, their order and health, and pruning. How one is named and
// committed is up to the CommitStrategy. Thread-safe, with one checkpoint being written at a time. Reading
// needs no lock.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "base/mutex.h"
#include "store/catalog.h"
#include "store/commit.h"
#include "store/manifest.h"
#include "store/replace.h"
#include "store/retention.h"
#include "store/writer_lock.h"

namespace tidemill::store {

// A small file that is committed with a checkpoint, for other programs to read.
struct Attachment {
  std::string name;  // Within the checkpoint's folder. It may hold slashes.
  std::string contents;
};
using Attachments = std::vector<std::shared_ptr<const Attachment>>;

// What a checkpoint's listing and manifest tell. Only the health and the files are known unless it is good.
struct Summary {
  Health health = Health::kGood;
  std::vector<Listed> files;  // The pins, at least.
  std::optional<double> metric;
  FileIdentity origin;
  std::optional<Base> base;
  bool thinned = false;
  bool has_strays = false;  // A rewrite is running, or was cut off.
};

// A checkpoint that a prune has left.
struct Standing {
  std::string path;
  Keep keep = Keep::kYes;
  bool is_link = false;
  bool is_needed = false;  // It would have gone, but is another's base.
};

class Folder {
 public:
  explicit Folder(std::unique_ptr<CommitStrategy> strategy)
      : strategy_(std::move(strategy)), catalog_(*strategy_) {}
  Folder(std::shared_ptr<Storage> storage, std::string path)
      : Folder(usual_commit(std::move(storage), std::move(path))) {}

  const std::shared_ptr<Storage>& storage() const { return strategy_->storage(); }
  const std::string& path() const { return strategy_->path(); }

  // Every committed checkpoint, damaged or not, oldest first.
  std::vector<Checkpoint> list() const;
  // Each step once, in commit order, without those known to be damaged.
  std::vector<int64_t> steps() const;
  // The steps that have a metric and are not damaged, the best first.
  std::vector<int64_t> ranking(Best best) const;

  // For a reader: it holds the checkpoint that was the newest when the call began, or a newer one.
  CommitStrategy::Scan scan() const;
  // As much as the names of a checkpoint's files tell, and what restores have found out.
  Health health(const std::string& checkpoint) const;
  // Takes checkpoints off the end of `left`, up to the newest committed one that is wanted. It lists the
  // folder again as needed, so that a writer who prunes meanwhile never makes it give an older one, or none.
  std::optional<Checkpoint> take_newest(CommitStrategy::Scan& left,
                                        const std::function<bool(const Checkpoint&)>& wanted) const;

  // What a restore found out. A damaged checkpoint no longer counts as kept; one that could not be read for
  // another reason is never removed by this writer.
  void note_damaged(const std::string& path, const std::string& cause);
  void note_unreadable(const std::string& path);
  // Lets later runs know of the damage too. For the writer; `prune` does it first.
  void record_damage() noexcept;

  // Makes the folder and becomes its one writer. Later calls do nothing, and concurrent ones wait.
  void lock();
  void unlock();
  // Throws if another writer has taken the folder over.
  void check_lock();

  // Clears leftovers, and returns the folder in which the ranks write their files.
  std::string begin(int64_t step);
  // Instead of `begin`, for a copy that keeps its name and so its place in the order. It removes a damaged or
  // unfinished checkpoint of that name, and pins the base that the copy will have.
  std::string begin_copy(uint64_t sequence, int64_t step, const std::optional<Base>& base);
  // The saves that begin from now on get higher sequence numbers than this.
  void order_after(uint64_t sequence);
  // The ranks' files are durable. Returns the checkpoint's final path, once that is durable too.
  std::string commit(const std::string& draft, const Manifest& manifest, const Attachments& attachments = {});
  void abandon(const std::string& draft) noexcept;
  // Removes what the policy does not keep, and the older copies of a step, but never another's base. Returns
  // what is left, oldest first. The newest checkpoint is already safe, so trouble here is only a warning.
  std::vector<Standing> prune(const Retention& retention) noexcept;
  // For another thread than the one that saves. Does nothing unless the last save that began has committed.
  void prune_between_saves(const Retention& retention) noexcept;

  // No prune removes this one checkpoint until `release`, which repeats the last prune if that spared it.
  void hold(std::string path);
  void release() noexcept;

  // For a reader, which must not wait for the writer.
  Summary examine(const std::string& path) const;
  // For the writer, which remembers what it has seen.
  Summary summary(const std::string& path);
  // As Replacer's.
  bool replace(const std::string& path, const Manifest& next);
  void settle(const std::string& path);

  void warn(std::string message);
  std::vector<std::string> take_warnings();

 private:
  struct Choice {
    Standing standing;
    bool remove = false;
    std::vector<Listed> files = {};
  };

  Health look(const std::string& path, const std::vector<Listed>& files) const;
  void attach(const std::string& draft, const Attachment& attachment);
  bool holds_lock();
  bool is_held(const std::string& path) const;
  std::string begin_draft(uint64_t sequence, int64_t step) REQUIRES(writing_);
  void remove_leftovers(CommitStrategy::Scan& found) REQUIRES(writing_);
  void write_damage_notes() noexcept REQUIRES(writing_);

  // In pruning.cpp.
  Summary refresh(const std::string& path) REQUIRES(writing_);
  Summary recall(const std::string& path) REQUIRES(writing_);
  Replacer replacer();
  std::vector<Choice> choose(const Retention& retention) REQUIRES(writing_);
  std::vector<Standing> remove_unwanted(const Retention& retention) noexcept REQUIRES(writing_);

  const std::unique_ptr<CommitStrategy> strategy_;

  // These two are held during storage operations. They are taken in this order, and `mutex_` last.
  Mutex locking_;
  Mutex writing_;
  Catalog catalog_ GUARDED_BY(writing_);
  uint64_t last_leftover_ GUARDED_BY(writing_) = 0;  // A sequence number.
  Checkpoint begun_ GUARDED_BY(writing_);
  std::string last_commit_ GUARDED_BY(writing_);               // Its draft.
  std::set<std::string> noted_ GUARDED_BY(writing_);           // The damaged ones that need no note any more.
  std::set<std::string> doubtful_ GUARDED_BY(writing_);        // Those that were not good when last examined.
  std::map<std::string, Summary> known_ GUARDED_BY(writing_);  // Those that were.
  Retention put_off_ GUARDED_BY(writing_);  // Of the last prune, if that spared the checkpoint that is held.
  bool last_save_is_durable_ GUARDED_BY(writing_) = false;

  mutable Mutex mutex_;
  std::shared_ptr<WriterLock> lock_ GUARDED_BY(mutex_);
  std::map<std::string, std::string> damaged_ GUARDED_BY(mutex_);
  std::set<std::string> unreadable_ GUARDED_BY(mutex_);
  uint64_t ordered_after_ GUARDED_BY(mutex_) = 0;
  std::string held_ GUARDED_BY(mutex_);
  std::vector<std::string> warnings_ GUARDED_BY(mutex_);
};

}  // namespace tidemill::store

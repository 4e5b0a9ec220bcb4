// The ways in which a checkpoint appears in its folder whole, and leaves it whole. Any thread may read
// through a strategy, which then changes nothing. Folder owns one, and lets only its one writer change
// anything.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "store/storage.h"

namespace tidemill::store {

enum class Health {
  kNotOurs,
  kUnfinished,  // It is being written, or its save was cut off.
  kGone,        // It is being removed, or has been.
  kDamaged,
  kUnreadable,
  kGood,
};

inline bool is_committed(Health health) {
  return health >= Health::kDamaged;
}

struct Checkpoint {
  uint64_t sequence = 0;
  int64_t step = 0;
  std::string path;
  // It belongs to whoever made the link: it is read, and never removed.
  bool is_link = false;
  Health health = Health::kGood;  // Until somebody has looked.
};

inline bool committed_before(const Checkpoint& a, const Checkpoint& b) {
  return std::pair(a.sequence, a.step) < std::pair(b.sequence, b.step);
}

class CommitStrategy {
 public:
  struct Scan {
    std::vector<Checkpoint> named;  // The folders with a checkpoint's name, oldest first.
    std::vector<std::string> drafts;
    uint64_t last_sequence = 0;
  };
  // Throws if another writer has taken the folder over.
  using CheckLock = std::function<void()>;
  struct Draft {
    std::string path;
    std::string committed_path;
  };

  CommitStrategy(std::shared_ptr<Storage> storage, std::string path)
      : storage_(std::move(storage)), path_(std::move(path)) {}
  virtual ~CommitStrategy() = default;

  const std::shared_ptr<Storage>& storage() const { return storage_; }
  const std::string& path() const { return path_; }

  virtual Scan scan() const;
  // As much as the names of a checkpoint's files tell.
  virtual Health look(const std::string& checkpoint, const std::vector<Listed>& files) const = 0;

  // Where the drafts and the writer's lock are.
  virtual std::string work_folder() const { return path_; }
  // A new writer finds out what the storage can do. Throws if no save could work.
  virtual void prepare() {}
  // Completes what a killed writer had already committed. Calls `check_lock` between looking and acting.
  virtual void recover(const CheckLock& /*check_lock*/) {}
  // The saves that were cut off.
  virtual std::vector<std::string> leftovers(const Scan& scan) const { return scan.drafts; }

  virtual Draft begin(uint64_t sequence, int64_t step) = 0;
  // Calls `write_manifest` at the right moment. Returns the checkpoint's path, once that is durable.
  virtual std::string commit(const std::string& draft, const std::function<void()>& write_manifest) = 0;
  virtual void abandon(const std::string& draft) { remove_our_files(draft); }
  // `check_lock` has just passed. A strategy whose names come round again must ask once more.
  virtual void remove(const std::string& checkpoint, const CheckLock& check_lock) = 0;

 protected:
  // Returns whether the folder went too, which it does not if it holds somebody else's files.
  bool remove_our_files(const std::string& folder);
  // Tries it, in the work folder.
  bool renames_folders();

  const std::shared_ptr<Storage> storage_;
  const std::string path_;
};

// For a file system: the checkpoint is written under a draft's name, and a rename commits it.
std::unique_ptr<CommitStrategy> commit_by_rename(std::shared_ptr<Storage> storage, std::string path);

// For an object store or a mounted bucket: it is written under its own name, and the manifest, written last,
// commits it.
std::unique_ptr<CommitStrategy> commit_by_manifest(std::shared_ptr<Storage> storage, std::string path);

// Whichever of those two the storage allows. On a file system the first writer that cannot rename a folder
// leaves a mark, which all later writers and readers follow.
std::unique_ptr<CommitStrategy> usual_commit(std::shared_ptr<Storage> storage, std::string path);

// For a Hugging Face Trainer's output folder: by rename in a hidden folder, and from there to `checkpoint-N`.
// The plain Trainer's checkpoints are listed and pruned beside ours.
std::unique_ptr<CommitStrategy> commit_for_trainer(std::shared_ptr<Storage> storage, std::string path);

}  // namespace tidemill::store

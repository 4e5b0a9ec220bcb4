// The ways in which a checkpoint appears in its folder whole, and leaves it whole. A strategy keeps no state,
// so any thread may read through it. Folder owns one, and lets only its one writer change anything.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "store/storage.h"

namespace tidemill::store {

struct Checkpoint {
  uint64_t sequence = 0;
  int64_t step = 0;
  std::string path;
  // It belongs to whoever made the link: it is read, and never removed.
  bool is_link = false;
};

inline bool committed_before(const Checkpoint& a, const Checkpoint& b) {
  return std::pair(a.sequence, a.step) < std::pair(b.sequence, b.step);
}

enum class Health { kNotOurs, kUnfinished, kDamaged, kUnreadable, kGood };

class CommitStrategy {
 public:
  struct Scan {
    std::vector<Checkpoint> named;  // The folders with a checkpoint's name, oldest first.
    std::vector<std::string> drafts;
    uint64_t last_sequence = 0;
  };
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
  virtual Health look(const std::vector<Listed>& files) const = 0;

  // Where the drafts and the writer's lock are.
  virtual std::string work_folder() const { return path_; }
  // Completes what a killed writer had already committed.
  virtual void recover() {}
  // The saves that were cut off.
  virtual std::vector<std::string> leftovers(const Scan& scan) const { return scan.drafts; }

  virtual Draft begin(uint64_t sequence, int64_t step) = 0;
  // Calls `write_manifest` at the right moment. Returns the checkpoint's path, once that is durable.
  virtual std::string commit(const std::string& draft, const std::function<void()>& write_manifest) = 0;
  virtual void abandon(const std::string& draft) { remove_our_files(draft); }
  virtual void remove(const std::string& checkpoint) = 0;

 protected:
  // Returns whether the folder went too, which it does not if it holds somebody else's files.
  bool remove_our_files(const std::string& folder);

  const std::shared_ptr<Storage> storage_;
  const std::string path_;
};

// For a file system: the checkpoint is written under a draft's name, and a rename commits it.
std::unique_ptr<CommitStrategy> commit_by_rename(std::shared_ptr<Storage> storage, std::string path);

// For an object store: it is written under its own name, and the manifest, written last, commits it.
std::unique_ptr<CommitStrategy> commit_by_manifest(std::shared_ptr<Storage> storage, std::string path);

// Whichever of those two the storage allows.
std::unique_ptr<CommitStrategy> usual_commit(std::shared_ptr<Storage> storage, std::string path);

// For a Hugging Face Trainer's output folder: by rename in a hidden folder, and from there to `checkpoint-N`.
// The plain Trainer's checkpoints are listed and pruned beside ours.
std::unique_ptr<CommitStrategy> commit_for_trainer(std::shared_ptr<Storage> storage, std::string path);

}  // namespace tidemill::store

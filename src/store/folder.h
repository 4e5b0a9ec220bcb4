// A folder of checkpoints: their names and order, the commit, and retention. Thread-safe, with one
// checkpoint being written at a time. Reading needs no lock.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "store/manifest.h"
#include "store/storage.h"

namespace tidemill::store {

struct Retention {
  size_t keep = 0;         // The newest this many; 0 keeps all.
  int64_t keep_every = 0;  // And every step that is a multiple of this; 0 for none.
};

// A checkpoint's folder is named "<sequence>-step-<step>". The sequence gives the order of commits, which
// after a rollback is not the order of steps, and lets a step be saved again beside its old copy.
struct Checkpoint {
  uint64_t sequence = 0;
  int64_t step = 0;
  std::string path;
  // It belongs to whoever made the link: it is read, and never removed.
  bool is_link = false;
};

class Folder {
 public:
  Folder(std::shared_ptr<Storage> storage, std::string path, Retention retention);

  const std::shared_ptr<Storage>& storage() const { return storage_; }
  const std::string& path() const { return path_; }

  // Every committed checkpoint, damaged or not, oldest first.
  std::vector<Checkpoint> list() const;
  // Each step once, in commit order, without those known to be damaged.
  std::vector<int64_t> steps() const;

  // What a restore found out. A damaged checkpoint no longer counts as kept, in later runs too; one that
  // could not be read for another reason is never removed by this writer.
  void note_damaged(const std::string& path, const std::string& cause);
  void note_unreadable(const std::string& path);

  // Makes the folder and becomes its one writer. Later calls do nothing.
  void lock();
  void unlock();

  // Clears leftovers, and returns the folder in which the ranks write their files.
  std::string begin(int64_t step);
  // The ranks' files are durable. Returns the checkpoint's final path, once that is durable too.
  std::string commit(const std::string& draft, const Manifest& manifest);
  void abandon(const std::string& draft) noexcept;
  // Applies retention. The newest checkpoint is already safe, so trouble here is only a warning.
  void prune() noexcept;

  void warn(std::string message);
  std::vector<std::string> take_warnings();

 private:
  enum class Health { kNotOurs, kUnfinished, kDamaged, kUnreadable, kGood };
  struct Scan {
    std::vector<Checkpoint> named;
    std::vector<Checkpoint> drafts;
  };

  Scan scan() const;
  Health look(const std::string& path, const std::vector<Listed>& files) const;
  Health examine(const std::string& path) const;
  void remove(const std::string& path);
  bool remove_our_files(const std::string& path);
  void check_lock();
  void record_damage();

  const std::shared_ptr<Storage> storage_;
  const std::string path_;
  const Retention retention_;

  mutable std::mutex mutex_;
  bool locked_ = false;
  std::shared_ptr<Lock> lock_;
  std::map<std::string, std::string> damaged_;
  std::set<std::string> unreadable_;
  std::vector<std::string> warnings_;
};

}  // namespace tidemill::store

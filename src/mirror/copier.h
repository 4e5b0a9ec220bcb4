// Brings a mirror up to date with a folder, one checkpoint at a time. It has no thread of its own, and one
// thread at a time calls it. The mirror is an ordinary folder of checkpoints under the same retention, and
// this is its writer.
#pragma once

#include <functional>
#include <set>

#include "mirror/copy.h"
#include "mirror/relation.h"
#include "rewrite/rewriter.h"

namespace tidemill::mirror {

// The mirror is left as it is, because writing to it could cost checkpoints that are only there.
class Refused : public Error {
 public:
  using Error::Error;
};

// What the folder's writer knows.
struct Course {
  uint64_t saves = 0;  // Grows whenever there may be something new to do.
  store::Retention retention;
  bool has_saved = false;  // Until then the mirror, like the folder, is not pruned.
  bool reshapes = true;    // False leaves thinning and differences for later.
  bool folder_is_being_rewritten = false;
};

class Copier {
 public:
  struct Hooks {
    std::function<void(const Holdings&)> surveyed;  // What the mirror holds now.
    // As Copying's. `is_newest` is false for all work but a copy that will be the mirror's newest.
    std::function<void(bool is_newest, double done)> proceed;
  };
  enum class Next { kMore, kAfterRewriting, kNothing };

  Copier(std::shared_ptr<store::Folder> local, std::shared_ptr<store::Folder> remote,
         rewrite::RewriteOptions options, Hooks hooks);

  // Makes one copy or one rewrite, or prunes. If it throws, the mirror is still sound, and it may be called
  // again. `pace` is for rewrites that are computed on the mirror.
  Next step(const Course& course, rewrite::Pace& pace);

 private:
  Next advance(rewrite::Pace& pace);
  Holdings survey_mirror();
  bool may_write(const Holdings& local, const Holdings& remote) const;
  bool take_over(const Holdings& local, const Holdings& remote);
  const Held* choose_older(const std::vector<Held>& lacked, const Holdings& remote,
                           const Relation& relation) const;
  Copying copying(const Holdings& remote, bool is_newest);
  void copy(const Held& held, const Holdings& local, const Holdings& remote, bool is_newest);
  void note(const Held& held, const BadSource& trouble);
  Next reshape(const Holdings& local, const Holdings& remote, rewrite::Pace& pace);
  void run(const rewrite::Job& job, const Held* ours, const Holdings& remote, rewrite::Pace& pace);

  const std::shared_ptr<store::Folder> local_;
  const std::shared_ptr<store::Folder> remote_;
  const rewrite::RewriteOptions options_;
  const Hooks hooks_;
  rewrite::Rewriter planner_;  // It never starts a job.

  bool locked_ = false;
  bool older_ones_turn_ = false;
  bool rewrites_work_ = true;
  Course course_;                                         // Of the step that is running.
  std::optional<std::vector<store::Standing>> standing_;  // After the last prune, unless a change followed.
  std::set<std::string> tried_;                           // The copies and rewrites since the last save.
  std::set<std::string> fruitless_;
  std::set<std::string> contested_;  // Names under which another writer may still finish a file.
};

}  // namespace tidemill::mirror

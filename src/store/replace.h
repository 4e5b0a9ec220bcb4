// How a committed checkpoint changes its stored form in one step, and which checkpoints need another as their
// base. docs/format.md gives the order of operations. Only a folder's writer calls these, through Folder.
#pragma once

#include <functional>
#include <set>
#include <string>
#include <vector>

#include "store/commit.h"
#include "store/manifest.h"

namespace tidemill::store {

class Replacer {
 public:
  // Gives the checkpoints that were last seen with this base, in case somebody has deleted their pins.
  using Suspects = std::function<std::vector<std::string>(const std::string& base)>;

  Replacer(Storage& storage, CommitStrategy::CheckLock check_lock, Suspects suspects)
      : storage_(storage), check_lock_(std::move(check_lock)), suspects_(std::move(suspects)) {}

  // `next` has a new token, and its files are finished. Returns false, and gives them up, if the checkpoint
  // or its base has gone, or if thinning it would take something from another.
  bool replace(const std::string& checkpoint, const Manifest& next);

  // Completes or undoes a replacement that was cut off, and gives up the files that the manifest does not
  // name. `files` is a listing of the checkpoint.
  void settle(const std::string& checkpoint, const std::vector<Listed>& files);

  // Deletes the files that were given up. That can take long, and needs no lock.
  void sweep();

  struct Dependent {
    std::string path;
    bool thinned = false;
  };
  // The checkpoints whose base this is, with any that may be and cannot be read.
  std::vector<Dependent> dependents(const std::string& checkpoint, const std::vector<Listed>& files);

 private:
  bool is_possible(const std::string& checkpoint, const Manifest& next, const std::vector<Listed>& files);
  void pin(const std::string& checkpoint, const Base& base);
  void publish(const std::string& checkpoint, const Manifest& next);
  void decide(const std::string& checkpoint, const std::vector<Listed>& files);
  std::set<std::string> candidates(const std::string& checkpoint, const std::vector<Listed>& files);
  void give_up_strays(const std::string& checkpoint, const std::vector<Listed>& files);

  Storage& storage_;
  CommitStrategy::CheckLock check_lock_;
  Suspects suspects_;
  std::vector<std::string> given_up_;
};

// The paths that the pins among a checkpoint's files name. Those may have gone, or taken another base.
std::vector<std::string> pinned_by(const std::string& checkpoint, const std::vector<Listed>& files);

}  // namespace tidemill::store

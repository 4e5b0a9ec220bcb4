// How a folder stands to its mirror, and so the one order of all their checkpoints. It refers to the two
// Holdings, which must outlive it.
//
// Names give the order as long as one machine at a time goes on from the newest checkpoint. If the folder has
// checkpoints that it never sent, and the mirror has gone on without them, that is a fork, and the branch
// with the higher step leads.
#pragma once

#include "mirror/holdings.h"

namespace tidemill::mirror {

class Relation {
 public:
  Relation(const Holdings& local, const Holdings& remote);

  // Whether the folder descends from the mirror's newest checkpoint, or the mirror has none.
  bool knows_the_mirror() const { return known_; }
  bool is_fork() const { return !known_ && unsent_ != nullptr; }
  // Whether it came after all that the two have exchanged.
  bool is_unsent(const store::Checkpoint& ours) const;
  // The folder's newest checkpoint, if that has yet to become the mirror's newest and has the right to.
  const Held* leader() const;
  // Whether a restore prefers `theirs`, which is the mirror's, to `ours`.
  bool prefers(const store::Checkpoint& theirs, const store::Checkpoint& ours) const;

  // The good ones of both, twins once and oldest first.
  std::vector<Held> merged() const;
  // The local checkpoints that the mirror lacks and would keep, newest first.
  std::vector<Held> lacking(const store::Retention& retention) const;
  // What the folder records when its run goes on from the mirror's newest checkpoint, which there must be.
  Lineage adoption() const;

 private:
  enum class Place { kBefore, kByName, kAfter };  // Beside the mirror's checkpoints.

  Place place_of(const store::Checkpoint& ours) const;

  const Holdings& local_;
  const Holdings& remote_;
  const Held* theirs_;  // The mirror's newest.
  uint64_t since_;
  bool known_ = true;
  const Held* unsent_ = nullptr;  // The folder's newest, if that is unsent.
};

}  // namespace tidemill::mirror

// What a folder and its mirror hold, as plain values, and what follows from the two lists. A checkpoint has
// the same name in both, so the names give one order for all of them.
#pragma once

#include <string>
#include <vector>

#include "store/folder.h"

namespace tidemill::mirror {

struct Held : store::Checkpoint {
  std::string name;
  store::Summary summary;

  bool is_good() const { return health == store::Health::kGood; }
};

struct Holdings {
  std::vector<Held> all;  // The committed ones, oldest first.
  std::vector<Held> unfinished;
  uint64_t last_sequence = 0;     // Drafts count too.
  std::vector<std::string> runs;  // The tokens of its run marks. A folder should have one.

  const Held* find(std::string_view name) const;
  // The same checkpoint, if it is good here. Its stored form may differ.
  const Held* twin(const Held& other) const;
  const Held* newest_good() const;
};

// Throws if the folder cannot be listed. With `newest_only`, those before the newest good one are taken to be
// good, and have no summary.
Holdings survey(store::Folder& folder, bool newest_only = false);
// Nothing can be decided about a mirror without its newest checkpoint.
void expect_newest_readable(const store::Folder& folder, const Holdings& found);

// Leaves this run mark in the folder, and none of the others that `found` has.
void mark_run(store::Folder& folder, const std::vector<std::string>& found, const std::string& run);
// The run of a mirror that holds checkpoints. One without a mark is known by its newest checkpoint.
std::string run_of(const Holdings& remote);
// Whether both hold checkpoints, and nothing shows that they are of one run.
bool are_unrelated(const Holdings& local, const Holdings& remote);

// The good ones of both, each name once and oldest first. Under one name the local one counts.
std::vector<Held> merged(const Holdings& local, const Holdings& remote);
// As Folder's.
std::vector<int64_t> steps(const std::vector<Held>& good);
std::vector<int64_t> ranking(const std::vector<Held>& good, store::Best best);

// The local checkpoints that the mirror lacks and would keep, newest first.
std::vector<Held> lacking(const Holdings& local, const Holdings& remote, const store::Retention& retention);

}  // namespace tidemill::mirror

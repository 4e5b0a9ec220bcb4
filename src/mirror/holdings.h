// What a folder or its mirror holds, as plain values.
#pragma once

#include <string>
#include <vector>

#include "mirror/lineage.h"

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
  Lineage lineage;                // Only the local folder's is read.

  const Held* find(std::string_view name) const;
  // The same checkpoint, if it is good here. Its stored form may differ.
  const Held* twin(const Held& other) const;
  const Held* newest_good() const;
  // False if the anchor and all later ones are gone or damaged, so that a run may resume from an older one.
  bool has_reached_its_anchor() const;
};

// These throw if the folder cannot be listed. The last is for readers: it takes none of the writer's locks.
Holdings survey_remote(store::Folder& folder);
Holdings survey_local(store::Folder& folder);
Holdings view_local(const store::Folder& folder);

// Nothing can be decided about a mirror without its newest checkpoint.
void expect_newest_readable(const store::Folder& folder, const Holdings& found);

// The run of a mirror that holds checkpoints. One without a mark is known by its newest checkpoint.
std::string run_of(const Holdings& remote);
// Whether both hold checkpoints, and nothing shows that they are of one run.
bool are_unrelated(const Holdings& local, const Holdings& remote);

// As Folder's, of good checkpoints that are oldest first.
std::vector<int64_t> steps(const std::vector<Held>& good);
std::vector<int64_t> ranking(const std::vector<Held>& good, store::Best best);
// Those that a prune would leave, newest first.
std::vector<Held> kept(const std::vector<Held>& good, const store::Retention& retention);

}  // namespace tidemill::mirror

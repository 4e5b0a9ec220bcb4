// A run mark: the small file that says which run a folder holds and, in the local folder, from which of the
// mirror's checkpoints its own descend. Names alone cannot tell that once two machines have both gone on from
// one checkpoint. docs/format.md has the format.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "store/folder.h"

namespace tidemill::mirror {

struct Lineage {
  std::string run;
  // The mirror's newest checkpoint when this folder last sent one, or resumed from it. It may have no name.
  store::Base anchor = {};
  // The folder's checkpoints with higher sequence numbers than this came after the anchor.
  uint64_t since = 0;
  // Those above the first number and up to the second have been left behind by a restore, unless the
  // mirror has them too.
  uint64_t left_after = 0;
  uint64_t left_until = 0;

  bool has_left(uint64_t sequence) const { return sequence > left_after && sequence <= left_until; }
  bool operator==(const Lineage&) const = default;
};

std::string encode_lineage(const Lineage& lineage);
// Empty unless `encode_lineage` gives exactly this text.
std::optional<Lineage> decode_lineage(std::string_view text);

// The tokens in the names of a folder's run marks, in order. It should have one.
std::vector<std::string> list_runs(const store::Folder& folder);
// A mark that is damaged tells only its run, which errs towards seeing a fork.
Lineage read_lineage(const store::Folder& folder, const std::string& run);
// Writes or replaces the mark in one step, and removes those of the other `runs`.
void write_lineage(const store::Folder& folder, const Lineage& lineage, const std::vector<std::string>& runs);

}  // namespace tidemill::mirror

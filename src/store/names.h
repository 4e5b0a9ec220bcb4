// The name of every file and folder in a folder of checkpoints. See docs/format.md.
#pragma once

#include <algorithm>
#include <charconv>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "base/fail.h"
#include "store/storage.h"

namespace tidemill::store {

inline constexpr std::string_view kManifestName = "manifest.tide";
inline constexpr std::string_view kDamageNote = "damaged.txt";
inline constexpr std::string_view kLockName = ".lock";
// On a file system, a checkpoint carries this suffix while it is written and while it is removed.
inline constexpr std::string_view kDraftSuffix = ".partial";
// An object store shows nothing of a checkpoint until a file is finished. This empty object holds its place,
// so that a writer who takes over never picks the same name, and a save that was cut off can be found.
inline constexpr std::string_view kClaimName = ".begun";

// In the output folder of a Hugging Face Trainer.
inline constexpr std::string_view kTrainerPrefix = "checkpoint-";
inline constexpr std::string_view kTrainerHiddenName = ".tidemill";
inline constexpr std::string_view kTrainerOrderName = "tidemill.json";
inline constexpr std::string_view kTrainerStateName = "trainer_state.json";

inline std::string join(std::string_view folder, std::string_view name) {
  return formatted("{}/{}", folder, name);
}

inline std::string rank_file_name(size_t rank) {
  return formatted("rank-{}.tide", rank);
}

// The sequence gives the order of commits, which after a rollback is not the order of steps, and lets a step
// be saved again beside its old copy.
inline std::string checkpoint_name(uint64_t sequence, int64_t step) {
  return formatted("{:06}-step-{}", sequence, step);
}

// The number that follows the first `prefix` in `name`, or 0. Callers confirm by writing the name again.
inline int64_t number_after(std::string_view name, std::string_view prefix) {
  int64_t value = 0;
  if (const size_t at = name.find(prefix); at != std::string_view::npos) {
    std::from_chars(name.data() + at + prefix.size(), name.data() + name.size(), value);
  }
  return std::max<int64_t>(value, 0);
}

// Whether this is one of the files that make up a checkpoint.
inline bool is_ours(const Listed& file) {
  return !file.is_folder &&
         (file.name == kManifestName || file.name == kDamageNote || file.name == kClaimName ||
          file.name == rank_file_name(number_after(file.name, "rank-")));
}

inline const Listed* find_named(const std::vector<Listed>& files, std::string_view name) {
  const auto found =
      std::find_if(files.begin(), files.end(), [&](const Listed& f) { return f.name == name; });
  return found == files.end() ? nullptr : &*found;
}

inline bool has(const std::vector<Listed>& files, std::string_view name) {
  return find_named(files, name) != nullptr;
}

}  // namespace tidemill::store

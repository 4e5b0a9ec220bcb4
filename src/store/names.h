// The name of every file and folder in a folder of checkpoints (see docs/format.md) or of offloaded state.
#pragma once

#include <algorithm>
#include <charconv>
#include <cstdint>
#include <optional>
#include <random>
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
// Without renames, this empty file marks a checkpoint that is being written. It also holds the folder's place
// on an object store, so that a writer who takes over never picks the same name.
inline constexpr std::string_view kClaimName = ".begun";
// This empty file says that a folder on a file system is committed by manifest.
inline constexpr std::string_view kByManifestName = ".commit-by-manifest";
// Starts the name of a file that is being written, and of a folder that tests the file system.
inline constexpr std::string_view kScratchPrefix = ".tidemill-";
inline constexpr std::string_view kProbePrefix = ".tidemill-probe-";
// With a checkpoint's name after it, a file that says that that checkpoint may need this one.
inline constexpr std::string_view kPinPrefix = "base-of-";
// With random_digits after it, a small file that a folder and its mirror both hold.
inline constexpr std::string_view kRunPrefix = ".run-";

// In the output folder of a Hugging Face Trainer.
inline constexpr std::string_view kTrainerPrefix = "checkpoint-";
inline constexpr std::string_view kTrainerHiddenName = ".tidemill";
inline constexpr std::string_view kTrainerOrderName = "tidemill.json";
inline constexpr std::string_view kTrainerStateName = "trainer_state.json";

// In an offload folder, with random_digits between them.
inline constexpr std::string_view kOffloadPrefix = "tidemill-offload-";
inline constexpr std::string_view kOffloadSuffix = ".state";

inline std::string join(std::string_view folder, std::string_view name) {
  return formatted("{}/{}", folder, name);
}

inline std::string folder_of(std::string_view path) {
  const size_t slash = path.rfind('/');
  return slash == std::string_view::npos ? "." : std::string(path.substr(0, std::max<size_t>(slash, 1)));
}

inline std::string_view name_of(std::string_view path) {
  return path.substr(path.rfind('/') + 1);
}

inline std::string random_digits() {
  std::random_device random;
  return formatted("{:08x}{:08x}", random(), random());
}

inline std::string scratch_path(std::string_view folder, std::string_view prefix = kScratchPrefix) {
  return formatted("{}/{}{}{}", folder, prefix, random_digits(), kDraftSuffix);
}

inline std::string offload_file_name() {
  return formatted("{}{}{}", kOffloadPrefix, random_digits(), kOffloadSuffix);
}

inline bool is_offload_file(const Listed& file) {
  const size_t digits_end = kOffloadPrefix.size() + 16;
  return !file.is_folder && !file.is_link && file.name.starts_with(kOffloadPrefix) &&
         file.name.find_first_not_of("0123456789abcdef", kOffloadPrefix.size()) == digits_end &&
         file.name.substr(digits_end) == kOffloadSuffix;
}

// What random_digits gives. Each rewrite of a checkpoint has one in the names of its files.
inline bool is_token(std::string_view text) {
  return text.size() == 16 && text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

inline std::string rank_file_name(size_t rank, std::string_view token = "") {
  return token.empty() ? formatted("rank-{}.tide", rank) : formatted("rank-{}.{}.tide", rank, token);
}

// The manifest of a rewrite, until it takes the place of the checkpoint's own.
inline std::string next_manifest_name(std::string_view token) {
  return formatted("manifest.{}.tide", token);
}

// Tells rank 0 why there will be no such rank's file.
inline std::string failure_note_name(size_t rank, std::string_view token) {
  return formatted("rank-{}.{}.failed", rank, token);
}

// The token that a name like those three would hold, or nothing.
inline std::string_view token_in(std::string_view name) {
  const std::string_view token = name.substr(name.find('.') + 1, 16);
  return is_token(token) ? token : "";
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

// The sequence and the step, if `checkpoint_name` makes this name.
inline std::optional<std::pair<uint64_t, int64_t>> parse_checkpoint_name(std::string_view name) {
  const std::pair<uint64_t, int64_t> parsed(number_after(name, ""), number_after(name, "-step-"));
  return name == checkpoint_name(parsed.first, parsed.second) ? std::optional(parsed) : std::nullopt;
}

inline bool is_next_manifest(const Listed& file) {
  return !file.is_folder && !token_in(file.name).empty() &&
         file.name == next_manifest_name(token_in(file.name));
}

// A rank's file of any rewrite, or of none, whether finished, unfinished or failed.
inline bool is_rank_file(const Listed& file) {
  std::string_view name = file.name;
  const std::string_view token = token_in(name);
  if (!token.empty() && name.ends_with(kDraftSuffix)) name.remove_suffix(kDraftSuffix.size());
  const int64_t rank = number_after(name, "rank-");
  return !file.is_folder &&
         (name == rank_file_name(rank, token) || (!token.empty() && name == failure_note_name(rank, token)));
}

inline bool is_pin(const Listed& file) {
  return !file.is_folder && file.name.starts_with(kPinPrefix) &&
         parse_checkpoint_name(std::string_view(file.name).substr(kPinPrefix.size()));
}

// Whether this is one of the files that make up a checkpoint.
inline bool is_ours(const Listed& file) {
  return is_rank_file(file) || is_next_manifest(file) || is_pin(file) ||
         (!file.is_folder &&
          (file.name == kManifestName || file.name == kDamageNote || file.name == kClaimName));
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

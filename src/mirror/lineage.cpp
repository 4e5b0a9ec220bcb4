#include "mirror/lineage.h"

#include <sstream>

#include "store/names.h"

namespace tidemill::mirror {
namespace {

constexpr uint64_t kLongestMark = 512;

std::string mark_path(const store::Folder& folder, const std::string& run) {
  return formatted("{}/{}{}", folder.path(), store::kRunPrefix, run);
}

void replace_file(store::Storage& storage, const std::string& path, const std::string& text) {
  if (!storage.renames()) return write_whole(storage, path, text);
  const std::string scratch = path + std::string(store::kDraftSuffix);
  storage.remove_file(scratch);  // A writer that was killed may have left it.
  write_whole(storage, scratch, text);
  try {
    storage.rename(scratch, path);
  } catch (const store::Unsupported&) {
    storage.remove_file(scratch);
    storage.remove_file(path);
    write_whole(storage, path, text);
  }
}

}  // namespace

std::string encode_lineage(const Lineage& lineage) {
  const store::Base& anchor = lineage.anchor;
  return formatted("tidemill-run 1 {}\nanchor {} {} {}\nsince {}\nleft {} {}\n", lineage.run,
                   anchor.name.empty() ? "-" : anchor.name, anchor.origin.size, anchor.origin.index_checksum,
                   lineage.since, lineage.left_after, lineage.left_until);
}

std::optional<Lineage> decode_lineage(std::string_view text) {
  std::istringstream in{std::string(text)};
  in.imbue(std::locale::classic());
  Lineage lineage;
  store::Base& anchor = lineage.anchor;
  std::string word;
  in >> word >> word >> lineage.run;
  in >> word >> anchor.name >> anchor.origin.size >> anchor.origin.index_checksum;
  in >> word >> lineage.since >> word >> lineage.left_after >> lineage.left_until;
  if (anchor.name == "-") anchor.name.clear();
  const bool is_sound = store::is_token(lineage.run) && encode_lineage(lineage) == text &&
                        (anchor.name.empty() || store::parse_checkpoint_name(anchor.name)) &&
                        lineage.since <= INT64_MAX / 2 && lineage.left_until <= lineage.since;
  return is_sound ? std::optional(lineage) : std::nullopt;
}

std::vector<std::string> list_runs(const store::Folder& folder) {
  std::vector<std::string> runs;
  for (const store::Listed& file : folder.storage()->list(folder.path())) {
    if (!file.name.starts_with(store::kRunPrefix)) continue;
    const std::string token = file.name.substr(store::kRunPrefix.size());
    if (store::is_token(token)) runs.push_back(token);
  }
  std::ranges::sort(runs);
  return runs;
}

Lineage read_lineage(const store::Folder& folder, const std::string& run) {
  try {
    const auto file = folder.storage()->open(mark_path(folder, run));
    Buffer scratch;
    const ConstBytes bytes = file->read(0, std::min(file->size(), kLongestMark), scratch);
    const auto lineage = decode_lineage({reinterpret_cast<const char*>(bytes.data()), bytes.size()});
    if (lineage && lineage->run == run) return *lineage;
  } catch (const store::NotFound&) {
    // Its writer is replacing it.
  }
  return {run};
}

void write_lineage(const store::Folder& folder, const Lineage& lineage,
                   const std::vector<std::string>& runs) {
  store::Storage& storage = *folder.storage();
  replace_file(storage, mark_path(folder, lineage.run), encode_lineage(lineage));
  for (const std::string& other : runs) {
    if (other != lineage.run) storage.remove_file(mark_path(folder, other));
  }
  storage.sync_folder(folder.path());
}

}  // namespace tidemill::mirror

// The next manifest is first stored under a name of its own, and only then is the lock checked. So a writer
// that takes over either stops the old one there, or finds that file. On a file system it removes it, so that
// the old one's rename fails. On an object store it completes the same replacement, so that the old one's
// late write changes nothing.
#include "store/replace.h"

#include "store/names.h"
#include "store/reader.h"

namespace tidemill::store {
namespace {

std::optional<Manifest> sound_manifest(Storage& storage, const std::string& checkpoint,
                                       std::string_view name = kManifestName) {
  try {
    return read_manifest(storage, checkpoint, name);
  } catch (const CorruptionError&) {
    return std::nullopt;
  }
}

}  // namespace

std::vector<std::string> pinned_by(const std::string& checkpoint, const std::vector<Listed>& files) {
  std::vector<std::string> paths;
  for (const Listed& file : files) {
    if (is_pin(file)) paths.push_back(join(folder_of(checkpoint), file.name.substr(kPinPrefix.size())));
  }
  return paths;
}

bool Replacer::replace(const std::string& checkpoint, const Manifest& next) {
  std::vector<Listed> files = storage_.list(checkpoint);
  const bool possible = is_possible(checkpoint, next, files);
  if (possible) {
    if (next.base) pin(checkpoint, *next.base);
    storage_.sync_folder(checkpoint);
    files.push_back({next_manifest_name(next.token)});
    write_whole(storage_, join(checkpoint, files.back().name), manifest_file(next));
    publish(checkpoint, next);
  }
  give_up_strays(checkpoint, files);
  return possible;
}

void Replacer::settle(const std::string& checkpoint, const std::vector<Listed>& files) {
  decide(checkpoint, files);
  give_up_strays(checkpoint, files);
}

void Replacer::sweep() {
  for (const std::string& file : std::exchange(given_up_, {})) storage_.remove_file(file);
}

std::set<std::string> Replacer::candidates(const std::string& checkpoint, const std::vector<Listed>& files) {
  std::set<std::string> paths;
  for (std::string& path : pinned_by(checkpoint, files)) {
    if (parse_checkpoint_name(name_of(path)) < parse_checkpoint_name(name_of(checkpoint)))
      paths.insert(std::move(path));
  }
  // A dependent may have been renamed or copied, to `release` say, so that it is never pruned.
  const std::string parent = folder_of(checkpoint);
  for (const Listed& sibling : paths.empty() ? std::vector<Listed>() : storage_.list_folders(parent)) {
    if (sibling.is_link || sibling.name.ends_with(kDraftSuffix) || parse_checkpoint_name(sibling.name))
      continue;
    paths.insert(join(parent, sibling.name));
  }
  for (std::string& path : suspects_(checkpoint)) paths.insert(std::move(path));
  return paths;
}

std::vector<Replacer::Dependent> Replacer::dependents(const std::string& checkpoint,
                                                      const std::vector<Listed>& files) {
  std::vector<Dependent> found;
  for (const std::string& path : candidates(checkpoint, files)) {
    try {
      const std::vector<Listed> its_files = storage_.list(path);
      if (!has(its_files, kManifestName)) continue;
      if (parse_checkpoint_name(name_of(path)) && std::ranges::any_of(its_files, is_next_manifest)) {
        settle(path, its_files);
        sweep();
      }
      storage_.sync_folder(path);  // A writer that was killed may have left its manifest's name unsynced.
      const std::optional<Manifest> manifest = sound_manifest(storage_, path);
      if (manifest && manifest->base && manifest->base->name == name_of(checkpoint)) {
        found.push_back({path, manifest->thinned});
      }
    } catch (const Error&) {
      // Any folder of the user's may lie beside the checkpoints.
      if (parse_checkpoint_name(name_of(path))) found.push_back({path, false});
    }
  }
  return found;
}

bool Replacer::is_possible(const std::string& checkpoint, const Manifest& next,
                           const std::vector<Listed>& files) {
  const std::optional<Manifest> current = sound_manifest(storage_, checkpoint);
  // On some stores a write that is cut off leaves part of the manifest, which the next one then mends.
  const bool mends = !current && has(files, kManifestName) && has(files, next_manifest_name(next.token));
  if (!(mends || (current && current->origin == next.origin)) || !has_files_of(next, files)) return false;
  if (next.base) {
    const std::optional<Manifest> base =
        sound_manifest(storage_, join(folder_of(checkpoint), next.base->name));
    if (!base || base->origin != next.base->origin || (base->thinned && !next.thinned)) return false;
  }
  return !next.thinned || (current && current->thinned) ||
         std::ranges::all_of(dependents(checkpoint, files), &Dependent::thinned);
}

void Replacer::pin(const std::string& checkpoint, const Base& base) {
  const std::string folder = join(folder_of(checkpoint), base.name);
  const std::string file = formatted("{}/{}{}", folder, kPinPrefix, name_of(checkpoint));
  // Not empty, since people clear such files away.
  if (!storage_.exists(file)) write_whole(storage_, file, "That checkpoint may need this one.\n");
  storage_.sync_folder(folder);
}

void Replacer::publish(const std::string& checkpoint, const Manifest& next) {
  check_lock_();
  if (storage_.renames()) {
    storage_.rename(join(checkpoint, next_manifest_name(next.token)), join(checkpoint, kManifestName));
  } else {
    write_whole(storage_, join(checkpoint, kManifestName), manifest_file(next));
  }
}

void Replacer::decide(const std::string& checkpoint, const std::vector<Listed>& files) {
  for (const Listed& file : files) {
    if (!is_next_manifest(file)) continue;
    if (storage_.renames()) {  // It may never have been synced, and without it nobody can rename it.
      check_lock_();
      storage_.remove_file(join(checkpoint, file.name));
      continue;
    }
    const std::optional<Manifest> next = sound_manifest(storage_, checkpoint, file.name);
    if (!next || next->token != token_in(file.name) || !is_possible(checkpoint, *next, files)) continue;
    if (next->base) pin(checkpoint, *next->base);
    return publish(checkpoint, *next);
  }
}

// It goes by the listing that it is given, since other ranks may begin the next rewrite meanwhile.
void Replacer::give_up_strays(const std::string& checkpoint, const std::vector<Listed>& files) {
  const std::optional<Manifest> current = sound_manifest(storage_, checkpoint);
  if (!current || !has_files_of(*current, files)) return;  // What is left may be all that can be rescued.
  std::set<std::string> named;
  for (size_t rank = 0; rank < current->files.size(); ++rank)
    named.insert(rank_file_name(rank, current->token));
  std::vector<std::string> strays;
  for (const Listed& file : files) {
    if (is_next_manifest(file)) strays.insert(strays.begin(), file.name);
    if (is_rank_file(file) && !named.contains(file.name)) strays.push_back(file.name);
  }
  if (strays.empty()) return;
  storage_.sync_folder(checkpoint);
  check_lock_();
  for (const std::string& name : strays) given_up_.push_back(join(checkpoint, name));
}

}  // namespace tidemill::store

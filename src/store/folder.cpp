#include "store/folder.h"

#include <algorithm>
#include <charconv>

#include "base/fail.h"
#include "store/reader.h"

namespace tidemill::store {
namespace {

// On a file system, a checkpoint carries this suffix while it is written and while it is removed.
constexpr std::string_view kDraftSuffix = ".partial";
constexpr std::string_view kDamageNote = "damaged.txt";
constexpr std::string_view kLockName = ".lock";
// An object store shows nothing of a checkpoint until a file is finished. This empty object holds its place,
// so that a writer who takes over never picks the same name, and a save that was cut off can be found.
constexpr std::string_view kClaimName = ".begun";

std::string join(std::string_view folder, std::string_view name) {
  return formatted("{}/{}", folder, name);
}

std::string checkpoint_name(uint64_t sequence, int64_t step) {
  return formatted("{:06}-step-{}", sequence, step);
}

// The number that follows the first `prefix` in `name`, or 0. Callers confirm by writing the name again.
int64_t number_after(std::string_view name, std::string_view prefix) {
  int64_t value = 0;
  if (const size_t at = name.find(prefix); at != std::string_view::npos) {
    std::from_chars(name.data() + at + prefix.size(), name.data() + name.size(), value);
  }
  return std::max<int64_t>(value, 0);
}

bool is_ours(const Listed& file) {
  return !file.is_folder &&
         (file.name == kManifestName || file.name == kDamageNote || file.name == kClaimName ||
          file.name == rank_file_name(number_after(file.name, "rank-")));
}

bool has(const std::vector<Listed>& files, std::string_view name) {
  return std::any_of(files.begin(), files.end(), [&](const Listed& file) { return file.name == name; });
}

}  // namespace

Folder::Folder(std::shared_ptr<Storage> storage, std::string path, Retention retention)
    : storage_(std::move(storage)), path_(std::move(path)), retention_(retention) {}

Folder::Scan Folder::scan() const {
  Scan found;
  for (const Listed& entry : storage_->list(path_)) {
    if (!entry.is_folder) continue;
    const Checkpoint checkpoint{uint64_t(number_after(entry.name, "")), number_after(entry.name, "-step-"),
                                join(path_, entry.name), entry.is_link};
    const std::string name = checkpoint_name(checkpoint.sequence, checkpoint.step);
    if (entry.name == name) found.named.push_back(checkpoint);
    if (entry.name == name + std::string(kDraftSuffix) && !entry.is_link) found.drafts.push_back(checkpoint);
  }
  std::sort(found.named.begin(), found.named.end(), [](const Checkpoint& a, const Checkpoint& b) {
    return std::pair(a.sequence, a.step) < std::pair(b.sequence, b.step);
  });
  return found;
}

// As much as the names of the files tell.
Folder::Health Folder::look(const std::string& path, const std::vector<Listed>& files) const {
  // Removal renames a folder first, so somebody else emptied this one, as the purge of a scratch disk does.
  if (files.empty() && storage_->renames()) return Health::kDamaged;
  if (std::none_of(files.begin(), files.end(), is_ours)) return Health::kNotOurs;
  if (!has(files, kManifestName)) return storage_->renames() ? Health::kDamaged : Health::kUnfinished;
  const std::lock_guard guard(mutex_);
  if (unreadable_.contains(path)) return Health::kUnreadable;
  return has(files, kDamageNote) || damaged_.contains(path) ? Health::kDamaged : Health::kGood;
}

// Also reads the manifest and compares the files' sizes, but reads no chunk.
Folder::Health Folder::examine(const std::string& path) const {
  try {
    const std::vector<Listed> files = storage_->list(path);
    if (const Health health = look(path, files); health != Health::kGood) return health;
    std::map<std::string, uint64_t> sizes;
    for (const Listed& file : files) sizes[file.name] = file.size;
    const Manifest manifest = read_manifest(*storage_, path);
    for (size_t rank = 0; rank < manifest.files.size(); ++rank) {
      if (sizes[rank_file_name(rank)] != manifest.files[rank].size) return Health::kDamaged;
    }
    return Health::kGood;
  } catch (const CorruptionError&) {
    return Health::kDamaged;
  } catch (const Error&) {
    return Health::kUnreadable;
  }
}

std::vector<Checkpoint> Folder::list() const {
  for (;;) {
    const std::vector<Checkpoint> named = scan().named;
    std::vector<Checkpoint> committed;
    for (const Checkpoint& checkpoint : named) {
      const Health health = look(checkpoint.path, storage_->list(checkpoint.path));
      if (health != Health::kNotOurs && health != Health::kUnfinished) committed.push_back(checkpoint);
    }
    // A writer may have replaced everything that the scan saw, and "none" would restart a run from scratch.
    if (!committed.empty() || named.empty()) return committed;
    const std::vector<Checkpoint> again = scan().named;
    if (again.empty() || again.back().path == named.back().path) return committed;
  }
}

std::vector<int64_t> Folder::steps() const {
  std::vector<int64_t> steps;
  for (const Checkpoint& checkpoint : scan().named) {
    const Health health = look(checkpoint.path, storage_->list(checkpoint.path));
    if (health != Health::kGood && health != Health::kUnreadable) continue;
    std::erase(steps, checkpoint.step);
    steps.push_back(checkpoint.step);
  }
  return steps;
}

void Folder::note_damaged(const std::string& path, const std::string& cause) {
  const std::lock_guard guard(mutex_);
  damaged_[path] = cause;
}

void Folder::note_unreadable(const std::string& path) {
  const std::lock_guard guard(mutex_);
  unreadable_.insert(path);
}

void Folder::lock() {
  if (const std::lock_guard guard(mutex_); locked_) return;
  storage_->make_folder(path_);
  std::shared_ptr<Lock> lock = storage_->lock(join(path_, kLockName));
  if (!lock)
    warn(formatted("the file system of {} has no locks, so a second writer would go unnoticed", path_));
  const std::lock_guard guard(mutex_);
  lock_ = std::move(lock);
  locked_ = true;
}

void Folder::unlock() {
  std::shared_ptr<Lock> released;
  const std::lock_guard guard(mutex_);
  released = std::move(lock_);
  locked_ = false;
}

void Folder::check_lock() {
  std::unique_lock guard(mutex_);
  const std::shared_ptr<Lock> lock = lock_;
  guard.unlock();
  if (lock) lock->check();
}

void Folder::record_damage() {
  std::unique_lock guard(mutex_);
  const auto damaged = damaged_;
  guard.unlock();
  for (const auto& [path, cause] : damaged) {
    const std::vector<Listed> files = storage_->list(path);
    if (!has(files, kManifestName) || has(files, kDamageNote)) continue;
    write_whole(*storage_, join(path, kDamageNote), cause + "\n");
    storage_->sync_folder(path);
  }
}

std::string Folder::begin(int64_t step) {
  lock();
  check_lock();
  Scan found = scan();
  uint64_t last = found.named.empty() ? 0 : found.named.back().sequence;
  // Without renames, a save that was cut off is the newest folder and has no manifest.
  for (; !storage_->renames() && !found.named.empty(); found.named.pop_back()) {
    const Checkpoint& newest = found.named.back();
    if (look(newest.path, storage_->list(newest.path)) != Health::kUnfinished) break;
    found.drafts.push_back(newest);
  }
  for (const Checkpoint& leftover : found.drafts) {
    last = std::max(last, leftover.sequence);
    abandon(leftover.path);
  }
  std::string draft = join(path_, checkpoint_name(last + 1, step));
  {
    // The name comes round again if the user has deleted a checkpoint.
    const std::lock_guard guard(mutex_);
    damaged_.erase(draft);
    unreadable_.erase(draft);
  }
  if (storage_->renames()) draft += kDraftSuffix;
  storage_->make_folder(draft);
  if (!storage_->renames()) {
    write_whole(*storage_, join(draft, kClaimName), "");
    check_lock();
  }
  return draft;
}

std::string Folder::commit(const std::string& draft, const Manifest& manifest) {
  if (!storage_->renames()) storage_->remove_file(join(draft, kClaimName));
  check_lock();
  const Trailer trailer = make_trailer(encode_manifest(manifest), kHeaderBytes);
  write_whole(*storage_, join(draft, kManifestName), make_header(FileKind::kManifest) + trailer.bytes);
  if (!storage_->renames()) return draft;
  std::string path = draft.substr(0, draft.size() - kDraftSuffix.size());
  storage_->sync_folder(draft);
  storage_->rename(draft, path);
  storage_->sync_folder(path_);
  return path;
}

void Folder::abandon(const std::string& draft) noexcept {
  try {
    remove_our_files(draft);
  } catch (const std::exception& error) {
    warn(formatted("an unfinished checkpoint stays until the next save: {}", error.what()));
  }
}

// The manifest goes first: without it, what a crash leaves behind is no checkpoint.
bool Folder::remove_our_files(const std::string& path) {
  storage_->remove_file(join(path, kManifestName));
  for (const Listed& file : storage_->list(path)) {
    if (is_ours(file)) storage_->remove_file(join(path, file.name));
  }
  return storage_->remove_folder(path);
}

void Folder::remove(const std::string& path) {
  if (!storage_->renames()) {
    remove_our_files(path);
    return;
  }
  const std::string draft = path + std::string(kDraftSuffix);
  storage_->rename(path, draft);
  storage_->sync_folder(path_);
  // Files that somebody else put there return to where they were.
  if (!remove_our_files(draft)) storage_->rename(draft, path);
}

void Folder::prune() noexcept {
  try {
    record_damage();
  } catch (const std::exception& error) {
    warn(formatted("a damaged checkpoint could not be marked: {}", error.what()));
  }
  try {
    const std::vector<Checkpoint> named = scan().named;
    std::map<int64_t, size_t> copies;
    for (const Checkpoint& checkpoint : named) ++copies[checkpoint.step];
    std::set<int64_t> kept;
    for (auto it = named.rbegin(); it != named.rend(); ++it) {
      const bool counting = kept.size() < retention_.keep;
      const bool milestone = retention_.keep_every > 0 && it->step % retention_.keep_every == 0;
      const bool wanted = !kept.contains(it->step) && (counting || milestone || retention_.keep == 0);
      // A run may keep thousands of these, and nothing depends on their health.
      if (wanted && !counting && copies[it->step] == 1) continue;

      const Health health = examine(it->path);
      if (health == Health::kNotOurs || health == Health::kUnreadable) continue;
      if (wanted && health == Health::kGood) kept.insert(it->step);
      if (it->is_link || (wanted && health != Health::kUnfinished)) continue;
      check_lock();
      remove(it->path);
    }
  } catch (const std::exception& error) {
    warn(formatted("old checkpoints stay until the next save: {}", error.what()));
  }
}

void Folder::warn(std::string message) {
  const std::lock_guard guard(mutex_);
  warnings_.push_back(std::move(message));
}

std::vector<std::string> Folder::take_warnings() {
  const std::lock_guard guard(mutex_);
  return std::exchange(warnings_, {});
}

}  // namespace tidemill::store

#include "store/folder.h"

#include "store/names.h"
#include "store/reader.h"

namespace tidemill::store {

// As much as the names of the files tell, and what restores have found out.
Health Folder::look(const std::string& path, const std::vector<Listed>& files) const {
  if (const Health health = strategy_->look(files); health != Health::kGood) return health;
  const MutexLock guard(mutex_);
  if (unreadable_.contains(path)) return Health::kUnreadable;
  return has(files, kDamageNote) || damaged_.contains(path) ? Health::kDamaged : Health::kGood;
}

// Also reads the manifest and compares the files' sizes, but reads no chunk.
Health Folder::examine(const std::string& path) const {
  try {
    const std::vector<Listed> files = storage()->list(path);
    if (const Health health = look(path, files); health != Health::kGood) return health;
    if (!has(files, kManifestName)) return Health::kGood;  // Another program's, which the strategy accepts.
    std::map<std::string, uint64_t> sizes;
    for (const Listed& file : files) sizes[file.name] = file.size;
    const Manifest manifest = read_manifest(*storage(), path);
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
    const std::vector<Checkpoint> named = strategy_->scan().named;
    std::vector<Checkpoint> committed;
    for (const Checkpoint& checkpoint : named) {
      const Health health = look(checkpoint.path, storage()->list(checkpoint.path));
      if (health != Health::kNotOurs && health != Health::kUnfinished) committed.push_back(checkpoint);
    }
    // A writer may have replaced everything that the scan saw, and "none" would restart a run from scratch.
    if (!committed.empty() || named.empty()) return committed;
    const std::vector<Checkpoint> again = strategy_->scan().named;
    if (again.empty() || again.back().path == named.back().path) return committed;
  }
}

std::vector<int64_t> Folder::steps() const {
  std::vector<int64_t> steps;
  for (const Checkpoint& checkpoint : strategy_->scan().named) {
    const Health health = look(checkpoint.path, storage()->list(checkpoint.path));
    if (health != Health::kGood && health != Health::kUnreadable) continue;
    std::erase(steps, checkpoint.step);
    steps.push_back(checkpoint.step);
  }
  return steps;
}

void Folder::note_damaged(const std::string& path, const std::string& cause) {
  const MutexLock guard(mutex_);
  damaged_[path] = cause;
}

void Folder::note_unreadable(const std::string& path) {
  const MutexLock guard(mutex_);
  unreadable_.insert(path);
}

void Folder::lock() {
  if (const MutexLock guard(mutex_); locked_) return;
  const std::string folder = strategy_->work_folder();
  storage()->make_folder(folder);
  std::shared_ptr<Lock> lock = storage()->lock(join(folder, kLockName));
  if (!lock)
    warn(formatted("the file system of {} has no locks, so a second writer would go unnoticed", path()));
  strategy_->recover();
  const MutexLock guard(mutex_);
  lock_ = std::move(lock);
  locked_ = true;
}

void Folder::unlock() {
  std::shared_ptr<Lock> released;
  const MutexLock guard(mutex_);
  released = std::move(lock_);
  locked_ = false;
}

void Folder::check_lock() {
  MutexLock guard(mutex_);
  const std::shared_ptr<Lock> lock = lock_;
  guard.unlock();
  if (lock) lock->check();
}

void Folder::record_damage() noexcept {
  try {
    MutexLock guard(mutex_);
    const auto damaged = damaged_;
    guard.unlock();
    for (const auto& [path, cause] : damaged) {
      const std::vector<Listed> files = storage()->list(path);
      if (!has(files, kManifestName) || has(files, kDamageNote)) continue;
      write_whole(*storage(), join(path, kDamageNote), cause + "\n");
      storage()->sync_folder(path);
    }
  } catch (const std::exception& error) {
    warn(formatted("a damaged checkpoint could not be marked: {}", error.what()));
  }
}

std::string Folder::begin(int64_t step) {
  lock();
  check_lock();
  strategy_->recover();
  const CommitStrategy::Scan found = strategy_->scan();
  for (const std::string& leftover : strategy_->leftovers(found)) abandon(leftover);
  CommitStrategy::Draft draft = strategy_->begin(found.last_sequence + 1, step);
  check_lock();
  // A name comes round again if the user has deleted a checkpoint, or if it is made from the step alone.
  const MutexLock guard(mutex_);
  damaged_.erase(draft.committed_path);
  unreadable_.erase(draft.committed_path);
  return std::move(draft.path);
}

void Folder::attach(const std::string& draft, const Attachment& attachment) {
  const std::string file = join(draft, attachment.name);
  const std::string folder = file.substr(0, file.rfind('/'));
  storage()->make_folder(folder);
  write_whole(*storage(), file, attachment.contents);
  if (folder != draft) storage()->sync_folder(folder);
}

std::string Folder::commit(const std::string& draft, const Manifest& manifest,
                           const Attachments& attachments) {
  for (const auto& attachment : attachments) attach(draft, *attachment);
  return strategy_->commit(draft, [&] {
    check_lock();
    const Trailer trailer = make_trailer(encode_manifest(manifest), kHeaderBytes);
    write_whole(*storage(), join(draft, kManifestName), make_header(FileKind::kManifest) + trailer.bytes);
  });
}

void Folder::abandon(const std::string& draft) noexcept {
  try {
    strategy_->abandon(draft);
  } catch (const std::exception& error) {
    warn(formatted("an unfinished checkpoint stays until the next save: {}", error.what()));
  }
}

void Folder::prune(const Retention& retention) noexcept {
  record_damage();
  try {
    const std::vector<Checkpoint> named = strategy_->scan().named;
    Census census;
    for (const Checkpoint& checkpoint : named) ++census.copies[checkpoint.step];
    for (auto it = named.rbegin(); it != named.rend(); ++it) {
      const Keep keep = census.kept.contains(it->step) ? Keep::kNo : retention(it->step, census);
      // A run may keep thousands of these, and nothing depends on their health.
      if (keep == Keep::kYes && census.copies[it->step] == 1) continue;

      const Health health = examine(it->path);
      if (health == Health::kNotOurs || health == Health::kUnreadable) continue;
      if (keep != Keep::kNo && health == Health::kGood) census.kept.insert(it->step);
      if (it->is_link || (keep != Keep::kNo && health != Health::kUnfinished)) continue;
      check_lock();
      strategy_->remove(it->path);
    }
  } catch (const std::exception& error) {
    warn(formatted("old checkpoints stay until the next save: {}", error.what()));
  }
}

void Folder::warn(std::string message) {
  const MutexLock guard(mutex_);
  warnings_.push_back(std::move(message));
}

std::vector<std::string> Folder::take_warnings() {
  const MutexLock guard(mutex_);
  return std::exchange(warnings_, {});
}

}  // namespace tidemill::store

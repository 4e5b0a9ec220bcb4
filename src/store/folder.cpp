#include "store/folder.h"

#include "store/names.h"

namespace tidemill::store {
namespace {

// Other programs may change a folder all the time.
constexpr int kMostRescans = 8;

uint64_t newest_sequence(const CommitStrategy::Scan& scan) {
  return scan.named.empty() ? 0 : scan.named.back().sequence;
}

}  // namespace

Health Folder::look(const std::string& path, const std::vector<Listed>& files) const {
  if (const Health health = strategy_->look(path, files); health != Health::kGood) return health;
  const MutexLock guard(mutex_);
  if (unreadable_.contains(path)) return Health::kUnreadable;
  return has(files, kDamageNote) || damaged_.contains(path) ? Health::kDamaged : Health::kGood;
}

// A large folder is listed in parts and in no order, so a listing can miss both a checkpoint that is
// committed meanwhile and the one that is pruned for it. A newer one that only a later listing shows was
// committed during this call.
CommitStrategy::Scan Folder::scan() const {
  uint64_t stamp = storage()->stamp(path());
  CommitStrategy::Scan first = strategy_->scan();
  for (int i = 0; i < kMostRescans; ++i) {
    const uint64_t before = std::exchange(stamp, storage()->stamp(path()));
    if (before == stamp) break;
    CommitStrategy::Scan again = strategy_->scan();
    if (newest_sequence(again) > newest_sequence(first)) return again;
  }
  return first;
}

Health Folder::health(const std::string& checkpoint) const {
  return look(checkpoint, storage()->list(checkpoint));
}

// A checkpoint that has gone was pruned for a newer one, which this search may have missed. With no new
// sequence number over two searches, only one commit can have happened, and the second search saw it.
std::optional<Checkpoint> Folder::take_newest(CommitStrategy::Scan& left,
                                              const std::function<bool(const Checkpoint&)>& wanted) const {
  for (bool unchanged_before = false;;) {
    std::optional<Checkpoint> found;
    bool any_gone = false;
    for (; !found && !left.named.empty(); left.named.pop_back()) {
      Checkpoint& each = left.named.back();
      if (!wanted(each)) continue;
      each.health = health(each.path);
      if (is_committed(each.health)) found = each;
      any_gone = any_gone || (!found && each.health != Health::kUnfinished);
    }
    if (found && !any_gone) return found;
    CommitStrategy::Scan again = scan();
    const bool unchanged = again.last_sequence == left.last_sequence;
    if (unchanged && unchanged_before) return found;
    unchanged_before = unchanged;
    left = std::move(again);
  }
}

std::vector<Checkpoint> Folder::list() const {
  CommitStrategy::Scan left = scan();
  std::optional<Checkpoint> newest = take_newest(left, [](const Checkpoint&) { return true; });
  if (!newest) return {};
  for (Checkpoint& each : left.named) each.health = health(each.path);
  std::erase_if(left.named, [](const Checkpoint& each) { return !is_committed(each.health); });
  left.named.push_back(std::move(*newest));
  return std::move(left.named);
}

std::vector<int64_t> Folder::steps() const {
  const std::vector<Checkpoint> all = list();
  std::unordered_set<int64_t> seen;
  std::vector<int64_t> steps;
  for (auto it = all.rbegin(); it != all.rend(); ++it) {
    if (it->health != Health::kDamaged && seen.insert(it->step).second) steps.push_back(it->step);
  }
  std::ranges::reverse(steps);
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
  const MutexLock one_at_a_time(locking_);
  if (const MutexLock guard(mutex_); lock_) return;
  const MutexLock writing(writing_);
  storage()->make_folder(strategy_->work_folder());
  auto lock = std::make_shared<WriterLock>(storage(), strategy_->work_folder());
  strategy_->prepare();
  strategy_->recover([&] { lock->check(); });
  catalog_.forget();
  known_.clear();
  const MutexLock guard(mutex_);
  lock_ = std::move(lock);
}

void Folder::unlock() {
  const MutexLock one_at_a_time(locking_);
  std::shared_ptr<WriterLock> released;
  const MutexLock writing(writing_);
  last_save_is_durable_ = false;  // So a thread that is late prunes nothing.
  const MutexLock guard(mutex_);
  released = std::move(lock_);
}

void Folder::check_lock() {
  MutexLock guard(mutex_);
  const std::shared_ptr<WriterLock> lock = lock_;
  guard.unlock();
  if (lock) lock->check();
}

bool Folder::holds_lock() {
  try {
    check_lock();
    return true;
  } catch (const Error&) {
    return false;
  }
}

void Folder::record_damage() noexcept {
  const MutexLock writing(writing_);
  write_damage_notes();
}

void Folder::write_damage_notes() noexcept {
  try {
    MutexLock guard(mutex_);
    if (damaged_.size() == noted_.size()) return;
    const auto damaged = damaged_;
    guard.unlock();
    catalog_.forget();  // A strategy may leave these out of its scan.
    for (const auto& [path, cause] : damaged) {
      if (noted_.contains(path)) continue;
      const std::vector<Listed> files = storage()->list(path);
      if (!files.empty() && is_committed(strategy_->look(path, files)) && !has(files, kDamageNote)) {
        write_whole(*storage(), join(path, kDamageNote), cause + "\n");
        storage()->sync_folder(path);
      }
      noted_.insert(path);
      doubtful_.insert(path);
    }
  } catch (const std::exception& error) {
    warn(formatted("a damaged checkpoint could not be marked: {}", error.what()));
  }
}

std::string Folder::begin(int64_t step) {
  lock();
  const MutexLock writing(writing_);
  last_save_is_durable_ = false;
  strategy_->recover([&] { check_lock(); });
  CommitStrategy::Scan& found = catalog_.current();
  remove_leftovers(found);
  MutexLock guard(mutex_);
  found.last_sequence = std::max(found.last_sequence, ordered_after_) + 1;
  guard.unlock();
  return begin_draft(found.last_sequence, step);
}

std::string Folder::begin_copy(uint64_t sequence, int64_t step, const std::optional<Base>& base) {
  lock();
  const MutexLock writing(writing_);
  last_save_is_durable_ = false;
  catalog_.forget();
  remove_leftovers(catalog_.current());
  last_leftover_ = 0;
  catalog_.forget();  // Until the next prune, since the copy need not be the newest.
  const std::string name = checkpoint_name(sequence, step);
  const std::string committed = join(path(), name);
  const Health health = refresh(committed).health;
  if (health > Health::kDamaged || health == Health::kNotOurs) fail("cannot write {}: it exists", committed);
  check_lock();
  if (health == Health::kDamaged) strategy_->remove(committed, [&] { check_lock(); });
  if (health == Health::kUnfinished) strategy_->abandon(committed);
  if (base) {
    const std::string folder = join(path(), base->name);
    const std::string pin = formatted("{}/{}{}", folder, kPinPrefix, name);
    known_.erase(folder);
    if (!storage()->exists(pin)) write_whole(*storage(), pin, "");
    storage()->sync_folder(folder);
  }
  return begin_draft(sequence, step);
}

void Folder::order_after(uint64_t sequence) {
  const MutexLock guard(mutex_);
  ordered_after_ = std::max(ordered_after_, sequence);
}

void Folder::hold(std::string path) {
  const MutexLock guard(mutex_);
  held_ = std::move(path);
}

void Folder::release() noexcept {
  const MutexLock writing(writing_);
  hold("");
  const Retention retention = std::exchange(put_off_, nullptr);
  if (retention && last_save_is_durable_) remove_unwanted(retention);
}

bool Folder::is_held(const std::string& path) const {
  const MutexLock guard(mutex_);
  return path == held_;
}

std::string Folder::begin_draft(uint64_t sequence, int64_t step) {
  CommitStrategy::Draft draft;
  catalog_.change([&] {
    draft = strategy_->begin(sequence, step);
    check_lock();
  });
  begun_ = {sequence, step, draft.committed_path};
  // A name comes round again if the user has deleted a checkpoint, or if it is made from the step alone.
  last_commit_.clear();
  put_off_ = nullptr;
  noted_.erase(begun_.path);
  doubtful_.erase(begun_.path);
  known_.erase(begun_.path);
  const MutexLock guard(mutex_);
  damaged_.erase(begun_.path);
  unreadable_.erase(begun_.path);
  return std::move(draft.path);
}

void Folder::remove_leftovers(CommitStrategy::Scan& found) {
  const std::vector<std::string> leftovers = strategy_->leftovers(found);
  check_lock();  // Or else they could be the drafts of a writer that has taken over.
  // A leftover's name is not used again, because its writer may still be running on another node.
  found.last_sequence = std::max(found.last_sequence, last_leftover_);
  if (!leftovers.empty()) last_leftover_ = found.last_sequence;
  found.drafts.clear();
  for (const std::string& leftover : leftovers) {
    try {
      catalog_.change([&] { strategy_->abandon(leftover); });
      catalog_.remove(leftover);
    } catch (const std::exception& error) {
      warn(formatted("an unfinished checkpoint stays until the next save: {}", error.what()));
    }
  }
}

void Folder::attach(const std::string& draft, const Attachment& attachment) {
  const std::string file = join(draft, attachment.name);
  const std::string folder = folder_of(file);
  storage()->make_folder(folder);
  write_whole(*storage(), file, attachment.contents);
  if (folder != draft) storage()->sync_folder(folder);
}

std::string Folder::commit(const std::string& draft, const Manifest& manifest,
                           const Attachments& attachments) {
  const MutexLock writing(writing_);
  for (const auto& attachment : attachments) attach(draft, *attachment);
  std::string path;
  catalog_.change([&] {
    path = strategy_->commit(draft, [&] {
      check_lock();
      write_whole(*storage(), join(draft, kManifestName), manifest_file(manifest));
    });
  });
  // A writer that took over meanwhile may have taken this for a leftover, so it must not be reported as
  // durable. Or it may count on it, so it must not be abandoned either.
  last_commit_ = draft;
  check_lock();
  catalog_.add(begun_);
  last_save_is_durable_ = true;
  return path;
}

void Folder::abandon(const std::string& draft) noexcept {
  const MutexLock writing(writing_);
  catalog_.forget();
  try {
    if (draft == last_commit_) return;
    if (holds_lock()) {
      strategy_->abandon(draft);
      // This draft alone showed that a leftover's name is taken. An empty one tells the next writer so.
      if (last_leftover_ != 0 && begun_.sequence == last_leftover_ + 1) {
        strategy_->begin(begun_.sequence, begun_.step);
      }
    } else if (strategy_->look(draft, storage()->list(draft)) == Health::kGone) {
      strategy_->abandon(draft);  // In any other state it may be a later writer's, under the same name.
    }
  } catch (const std::exception& error) {
    warn(formatted("an unfinished checkpoint stays until the next save: {}", error.what()));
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

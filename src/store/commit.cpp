#include "store/commit.h"

#include <atomic>

#include "store/names.h"
#include "store/reader.h"

namespace tidemill::store {
namespace {

// On a mount a manifest can be seen in part. It commits once it is whole, even if the claim is still there.
Health look_claimed(Storage& storage, const std::string& checkpoint, const std::vector<Listed>& files) {
  if (!has(files, kManifestName)) return Health::kUnfinished;
  try {
    read_manifest(storage, checkpoint);
  } catch (const CorruptionError&) {
    // If the claim has gone too, then so may the whole checkpoint, and a newer one has been committed.
    return has(storage.list(checkpoint), kClaimName) ? Health::kUnfinished : Health::kGone;
  } catch (const Unsupported&) {
    return Health::kUnfinished;  // Mountpoint does not open a file that is being written.
  } catch (const Error&) {
    return Health::kUnreadable;
  }
  return Health::kGood;
}

class ByRename : public CommitStrategy {
 public:
  using CommitStrategy::CommitStrategy;

  Health look(const std::string& checkpoint, const std::vector<Listed>& files) const override {
    if (has(files, kClaimName)) return look_claimed(*storage_, checkpoint, files);
    if (has(files, kManifestName)) return Health::kGood;
    if (!files.empty() && std::none_of(files.begin(), files.end(), is_ours)) return Health::kNotOurs;
    // Removal renames a folder first, so somebody else emptied one that is still there, as a purge does.
    return storage_->exists(checkpoint) ? Health::kDamaged : Health::kGone;
  }

  Draft begin(uint64_t sequence, int64_t step) override {
    const std::string committed = join(path_, checkpoint_name(sequence, step));
    Draft draft{committed + std::string(kDraftSuffix), committed};
    storage_->make_folder(draft.path);
    return draft;
  }

  std::string commit(const std::string& draft, const std::function<void()>& write_manifest) override {
    write_manifest();
    std::string committed = draft.substr(0, draft.size() - kDraftSuffix.size());
    storage_->sync_folder(draft);
    storage_->rename(draft, committed);
    storage_->sync_folder(path_);
    return committed;
  }

  void remove(const std::string& checkpoint, const CheckLock& /*check_lock*/) override {
    const std::string draft = checkpoint + std::string(kDraftSuffix);
    storage_->rename(checkpoint, draft);
    storage_->sync_folder(path_);
    // Files that somebody else put there return to where they were.
    if (!remove_our_files(draft)) storage_->rename(draft, checkpoint);
  }
};

class ByManifest : public CommitStrategy {
 public:
  using CommitStrategy::CommitStrategy;

  Health look(const std::string& checkpoint, const std::vector<Listed>& files) const override {
    if (has(files, kClaimName)) return look_claimed(*storage_, checkpoint, files);
    if (has(files, kManifestName)) return Health::kGood;
    return files.empty() || std::any_of(files.begin(), files.end(), is_ours) ? Health::kGone
                                                                             : Health::kNotOurs;
  }

  // A save that was cut off is the newest folder. It may have lost its claim to a clean-up that was cut off.
  std::vector<std::string> leftovers(const Scan& scan) const override {
    std::vector<std::string> found = scan.drafts;
    for (auto it = scan.named.rbegin(); it != scan.named.rend() && !it->is_link; ++it) {
      const Health health = look(it->path, storage_->list(it->path));
      if (health != Health::kUnfinished && health != Health::kGone) break;
      found.push_back(it->path);
    }
    return found;
  }

  Draft begin(uint64_t sequence, int64_t step) override {
    const std::string folder = join(path_, checkpoint_name(sequence, step));
    storage_->make_folder(folder);
    write_whole(*storage_, join(folder, kClaimName), "");
    return {folder, folder};
  }

  std::string commit(const std::string& draft, const std::function<void()>& write_manifest) override {
    storage_->sync_folder(draft);
    write_manifest();
    storage_->sync_folder(draft);
    storage_->remove_file(join(draft, kClaimName));
    return draft;
  }

  void remove(const std::string& checkpoint, const CheckLock& /*check_lock*/) override {
    abandon(checkpoint);
  }

  void abandon(const std::string& checkpoint) override {
    storage_->remove_file(join(checkpoint, kManifestName));
    try {
      storage_->sync_folder(checkpoint);
    } catch (const NotFound&) {
      return;
    }
    remove_our_files(checkpoint);
  }
};

class OnFileSystem : public CommitStrategy {
 public:
  OnFileSystem(std::shared_ptr<Storage> storage, std::string path)
      : CommitStrategy(std::move(storage), std::move(path)),
        by_rename_(storage_, path_),
        by_manifest_(storage_, path_) {}

  // The two differ only on a folder that has no manifest.
  Health look(const std::string& checkpoint, const std::vector<Listed>& files) const override {
    const Health health = by_rename_.look(checkpoint, files);
    return health == Health::kDamaged && storage_->exists(mark()) ? by_manifest_.look(checkpoint, files)
                                                                  : health;
  }

  void prepare() override {
    bool marked = storage_->exists(mark());
    if (!marked && !renames_folders()) {
      write_whole(*storage_, mark(), "");
      storage_->sync_folder(path_);
      marked = true;
    }
    writing_ = marked ? static_cast<CommitStrategy*>(&by_manifest_) : &by_rename_;
  }

  std::vector<std::string> leftovers(const Scan& scan) const override { return writing().leftovers(scan); }
  Draft begin(uint64_t sequence, int64_t step) override { return writing().begin(sequence, step); }
  std::string commit(const std::string& draft, const std::function<void()>& write_manifest) override {
    return writing().commit(draft, write_manifest);
  }
  void abandon(const std::string& draft) override { writing().abandon(draft); }
  void remove(const std::string& checkpoint, const CheckLock& check_lock) override {
    writing().remove(checkpoint, check_lock);
  }

 private:
  std::string mark() const { return join(path_, kByManifestName); }
  CommitStrategy& writing() const { return *writing_; }

  ByRename by_rename_;
  ByManifest by_manifest_;
  std::atomic<CommitStrategy*> writing_ = &by_rename_;
};

}  // namespace

CommitStrategy::Scan CommitStrategy::scan() const {
  Scan found;
  for (const Listed& entry : storage_->list_folders(path_)) {
    std::string_view name = entry.name;
    const bool is_draft = name.ends_with(kDraftSuffix) && !entry.is_link;
    if (is_draft) name.remove_suffix(kDraftSuffix.size());
    const auto parsed = parse_checkpoint_name(name);
    if (parsed) found.last_sequence = std::max(found.last_sequence, parsed->first);
    if (is_draft && (parsed || name.starts_with(kProbePrefix))) {
      found.drafts.push_back(join(path_, entry.name));
    } else if (parsed) {
      found.named.push_back({parsed->first, parsed->second, join(path_, name), entry.is_link});
    }
  }
  std::sort(found.named.begin(), found.named.end(), committed_before);
  return found;
}

// The folder holds a file, because gcsfuse does rename an empty one.
bool CommitStrategy::renames_folders() {
  const std::string from = scratch_path(work_folder(), kProbePrefix);
  const std::string to = scratch_path(work_folder(), kProbePrefix);
  storage_->make_folder(from);
  storage_->overwrite(join(from, kClaimName), "");
  try {
    storage_->rename(from, to);
  } catch (const Unsupported&) {
    remove_our_files(from);
    return false;
  }
  remove_our_files(to);
  return true;
}

// The manifest goes first: without it, what a crash leaves behind is no checkpoint.
bool CommitStrategy::remove_our_files(const std::string& folder) {
  storage_->remove_file(join(folder, kManifestName));
  for (const Listed& file : storage_->list(folder)) {
    if (is_ours(file)) storage_->remove_file(join(folder, file.name));
  }
  try {
    return storage_->remove_folder(folder);
  } catch (const Unsupported&) {
    return storage_->list(folder).empty();  // On Mountpoint a folder goes by itself, with its last file.
  }
}

std::unique_ptr<CommitStrategy> commit_by_rename(std::shared_ptr<Storage> storage, std::string path) {
  return std::make_unique<ByRename>(std::move(storage), std::move(path));
}

std::unique_ptr<CommitStrategy> commit_by_manifest(std::shared_ptr<Storage> storage, std::string path) {
  return std::make_unique<ByManifest>(std::move(storage), std::move(path));
}

std::unique_ptr<CommitStrategy> usual_commit(std::shared_ptr<Storage> storage, std::string path) {
  if (!storage->renames()) return commit_by_manifest(std::move(storage), std::move(path));
  return std::make_unique<OnFileSystem>(std::move(storage), std::move(path));
}

}  // namespace tidemill::store

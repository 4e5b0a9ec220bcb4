#include "store/commit.h"

#include "store/names.h"

namespace tidemill::store {
namespace {

class ByRename : public CommitStrategy {
 public:
  using CommitStrategy::CommitStrategy;

  Health look(const std::vector<Listed>& files) const override {
    // Removal renames a folder first, so somebody else emptied this one, as the purge of a scratch disk does.
    if (files.empty()) return Health::kDamaged;
    if (std::none_of(files.begin(), files.end(), is_ours)) return Health::kNotOurs;
    return has(files, kManifestName) ? Health::kGood : Health::kDamaged;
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

  void remove(const std::string& checkpoint) override {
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

  Health look(const std::vector<Listed>& files) const override {
    if (std::none_of(files.begin(), files.end(), is_ours)) return Health::kNotOurs;
    return has(files, kManifestName) ? Health::kGood : Health::kUnfinished;
  }

  // A save that was cut off is the newest folder, and has no manifest.
  std::vector<std::string> leftovers(const Scan& scan) const override {
    std::vector<std::string> found = scan.drafts;
    for (auto it = scan.named.rbegin(); it != scan.named.rend(); ++it) {
      if (look(storage_->list(it->path)) != Health::kUnfinished) break;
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
    storage_->remove_file(join(draft, kClaimName));
    write_manifest();
    return draft;
  }

  void remove(const std::string& checkpoint) override { remove_our_files(checkpoint); }
};

}  // namespace

CommitStrategy::Scan CommitStrategy::scan() const {
  Scan found;
  for (const Listed& entry : storage_->list(path_)) {
    if (!entry.is_folder) continue;
    const Checkpoint checkpoint{uint64_t(number_after(entry.name, "")), number_after(entry.name, "-step-"),
                                join(path_, entry.name), entry.is_link};
    const std::string name = checkpoint_name(checkpoint.sequence, checkpoint.step);
    if (entry.name == name) {
      found.named.push_back(checkpoint);
    } else if (entry.name == name + std::string(kDraftSuffix) && !entry.is_link) {
      found.drafts.push_back(checkpoint.path);
    } else {
      continue;
    }
    found.last_sequence = std::max(found.last_sequence, checkpoint.sequence);
  }
  std::sort(found.named.begin(), found.named.end(), committed_before);
  return found;
}

// The manifest goes first: without it, what a crash leaves behind is no checkpoint.
bool CommitStrategy::remove_our_files(const std::string& folder) {
  storage_->remove_file(join(folder, kManifestName));
  for (const Listed& file : storage_->list(folder)) {
    if (is_ours(file)) storage_->remove_file(join(folder, file.name));
  }
  return storage_->remove_folder(folder);
}

std::unique_ptr<CommitStrategy> commit_by_rename(std::shared_ptr<Storage> storage, std::string path) {
  return std::make_unique<ByRename>(std::move(storage), std::move(path));
}

std::unique_ptr<CommitStrategy> commit_by_manifest(std::shared_ptr<Storage> storage, std::string path) {
  return std::make_unique<ByManifest>(std::move(storage), std::move(path));
}

std::unique_ptr<CommitStrategy> usual_commit(std::shared_ptr<Storage> storage, std::string path) {
  const auto make = storage->renames() ? commit_by_rename : commit_by_manifest;
  return make(std::move(storage), std::move(path));
}

}  // namespace tidemill::store

// Scripts resume from any `checkpoint-N` that they find, so one is never there in part. It is committed in a
// hidden folder first, and whatever was committed there is published, by this writer or else by the next.
#include <nlohmann/json.hpp>
#include <set>

#include "store/commit.h"
#include "store/names.h"
#include "store/reader.h"

namespace tidemill::store {
namespace {

constexpr uint64_t kLongestOrderFile = 4096;

class ForTrainer : public CommitStrategy {
 public:
  ForTrainer(std::shared_ptr<Storage> storage, std::string path)
      : CommitStrategy(std::move(storage), std::move(path)),
        hidden_(commit_by_rename(storage_, join(path_, kTrainerHiddenName))) {}

  // A checkpoint with a note of damage is left out, so that it is neither counted nor pruned.
  Scan scan() const override {
    std::set<std::string> vanished;  // A mount's cached listing may go on showing these.
    return scan(vanished);
  }

  Scan scan(std::set<std::string>& vanished) const {
    Scan found;
    std::vector<Dated> ours;
    std::vector<Dated> plain;
    for (const Listed& entry : storage_->list_folders(path_)) {
      const int64_t step = number_after(entry.name, kTrainerPrefix);
      const std::string folder = published_path(step);
      if (join(path_, entry.name) != folder) continue;
      const std::vector<Listed> files = storage_->list(folder);
      const Listed* order = find_named(files, kTrainerOrderName);
      // The plain Trainer writes its state last.
      const Listed* last = order != nullptr ? order : find_named(files, kTrainerStateName);
      const uint64_t sequence = order != nullptr ? read_sequence(folder) : 0;
      if (sequence == 0 && !storage_->exists(folder) && vanished.insert(folder).second) {
        return scan(vanished);  // It was pruned, for a newer one.
      }
      found.last_sequence = std::max(found.last_sequence, sequence);
      if (last == nullptr || has(files, kDamageNote)) continue;
      (order != nullptr ? ours : plain)
          .push_back({{sequence, step, folder, entry.is_link}, last->modified_ns});
    }
    std::sort(ours.begin(), ours.end(), committed_before);
    std::sort(plain.begin(), plain.end(), committed_before);
    // The plain Trainer's are the older ones, unless it went on from our newest.
    const auto went_on = std::stable_partition(plain.begin(), plain.end(), [&](const Dated& each) {
      return ours.empty() || each.step <= ours.back().step || each.modified_ns <= ours.back().modified_ns;
    });
    plain.insert(went_on, ours.begin(), ours.end());
    found.named.assign(plain.begin(), plain.end());
    return found;
  }

  Health look(const std::string& /*checkpoint*/, const std::vector<Listed>& files) const override {
    if (has(files, kTrainerOrderName)) return has(files, kManifestName) ? Health::kGood : Health::kDamaged;
    return has(files, kTrainerStateName) ? Health::kGood : Health::kNotOurs;
  }

  std::string work_folder() const override { return hidden_->path(); }

  void prepare() override {
    if (renames_folders()) return;
    fail(
        "cannot save in {}: its file system cannot rename a folder, so a checkpoint-N could be seen in part; "
        "put output_dir on another file system, or mount a bucket that has a hierarchical namespace",
        path_);
  }

  void recover(const CheckLock& check_lock) override {
    const std::vector<Listed> left = storage_->list_folders(work_folder());
    if (left.empty()) return;
    const Scan hidden = hidden_->scan();
    check_lock();
    last_hidden_ = std::max(last_hidden_, hidden.last_sequence);
    for (const Checkpoint& committed : hidden.named) {
      const std::vector<Listed> files = storage_->list(committed.path);
      // What a removal or a copy left in part must not take the place of a good checkpoint.
      if (!looks_whole(*storage_, committed.path, files)) continue;
      if (has(files, kTrainerOrderName) || upgrade(committed)) publish(committed.path);
    }
    for (const Listed& entry : left) remove_if_possible(join(work_folder(), entry.name));
  }

  Draft begin(uint64_t sequence, int64_t step) override {
    const std::string draft = hidden_->begin(std::max(sequence, last_hidden_ + 1), step).path;
    write_sequence(join(draft, kTrainerOrderName), sequence);
    return {draft, published_path(step)};
  }

  std::string commit(const std::string& draft, const std::function<void()>& write_manifest) override {
    return publish(hidden_->commit(draft, write_manifest));
  }

  void abandon(const std::string& draft) override { remove_tree(draft); }

  // With all that callbacks have added, as Trainer does it.
  void remove(const std::string& checkpoint, const CheckLock& check_lock) override {
    const std::string aside = move_aside(checkpoint);
    try {
      check_lock();
    } catch (const Error&) {
      storage_->rename(aside, checkpoint);  // A writer that took over may have saved this step again.
      throw;
    }
    storage_->sync_folder(path_);
    remove_if_possible(aside);
  }

 private:
  struct Dated : Checkpoint {
    int64_t modified_ns = 0;
  };

  std::string published_path(int64_t step) const { return formatted("{}/{}{}", path_, kTrainerPrefix, step); }

  // 0 for a file that makes no sense, which so counts as the oldest.
  uint64_t read_sequence(const std::string& folder) const {
    std::unique_ptr<ReadFile> file;
    try {
      file = storage_->open(join(folder, kTrainerOrderName));
    } catch (const NotFound&) {
      return 0;  // The user is deleting the checkpoint.
    }
    Buffer scratch;
    const ConstBytes bytes = file->read(0, std::min(file->size(), kLongestOrderFile), scratch);
    const std::string_view text(reinterpret_cast<const char*>(bytes.data()), bytes.size());
    const auto order = nlohmann::json::parse(text, nullptr, false);
    const auto sequence = order.find("sequence");
    return sequence != order.end() && sequence->is_number_unsigned() ? sequence->get<uint64_t>() : 0;
  }

  void write_sequence(const std::string& file, uint64_t sequence) {
    write_whole(*storage_, file, formatted("{{\"sequence\": {}}}\n", sequence));
  }

  int64_t committed_at(const std::string& folder) const {
    const std::vector<Listed> files = storage_->list(folder);
    const Listed* file = find_named(files, has(files, kManifestName) ? kManifestName : kTrainerStateName);
    return file != nullptr ? file->modified_ns : 0;
  }

  // Version 1 added the small files after the commit, and the order last, so Trainer's state may be cut
  // short here. The checkpoint holds a copy, which a resume writes out if the file is missing.
  // Returns false if the step was saved again later.
  bool upgrade(const Checkpoint& committed) {
    const Scan found = scan();
    const int64_t time = committed_at(committed.path);
    bool overtaken = false;
    for (const Checkpoint& each : found.named) {
      if (each.step < committed.step || committed_at(each.path) <= time) continue;
      if (each.step == committed.step) return false;
      overtaken = true;
    }
    const std::string order = join(committed.path, kTrainerOrderName);
    const std::string draft = order + std::string(kDraftSuffix);
    storage_->remove_file(join(committed.path, kTrainerStateName));
    storage_->remove_file(draft);
    storage_->sync_folder(committed.path);
    write_sequence(draft, overtaken ? 0 : found.last_sequence + 1);
    storage_->rename(draft, order);
    storage_->sync_folder(committed.path);
    return true;
  }

  std::string publish(const std::string& committed) {
    const std::string name = committed.substr(work_folder().size());
    std::string published = published_path(number_after(name, "-step-"));
    // A writer that took over may have published it already.
    const bool replaces = storage_->exists(published) && storage_->exists(committed);
    const std::string aside = replaces ? move_aside(published) : "";
    try {
      storage_->rename(committed, published);
    } catch (const NotFound&) {
      if (replaces) storage_->rename(aside, published);
      throw;
    }
    storage_->sync_folder(path_);
    storage_->sync_folder(work_folder());
    if (replaces) remove_if_possible(aside);
    return published;
  }

  std::string move_aside(const std::string& checkpoint) {
    std::string aside = formatted("{}/scratch-{}", work_folder(), random_digits());
    storage_->rename(checkpoint, aside);
    return aside;
  }

  // On NFS a file that is open cannot go. It is out of sight, and the next save tries again.
  void remove_if_possible(const std::string& path) {
    try {
      remove_tree(path);
    } catch (const Error&) {
    }
  }

  // Never follows a link.
  void remove_tree(const std::string& path) {
    const std::vector<Listed> siblings = storage_->list(folder_of(path));
    if (const Listed* entry = find_named(siblings, name_of(path))) remove_entry(path, *entry);
  }

  void remove_entry(const std::string& path, const Listed& entry) {
    if (!entry.is_folder || entry.is_link) return storage_->remove_file(path);
    for (const Listed& child : storage_->list(path)) remove_entry(join(path, child.name), child);
    storage_->remove_folder(path);
  }

  const std::unique_ptr<CommitStrategy> hidden_;
  // A leftover's name is not used again, because its writer may still be running on another node.
  uint64_t last_hidden_ = 0;
};

}  // namespace

std::unique_ptr<CommitStrategy> commit_for_trainer(std::shared_ptr<Storage> storage, std::string path) {
  return std::make_unique<ForTrainer>(std::move(storage), std::move(path));
}

}  // namespace tidemill::store

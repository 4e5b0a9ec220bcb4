// Scripts resume from any `checkpoint-N` that they find, so one is never there in part. It is committed in a
// hidden folder first, and whatever was committed there is published, by this writer or else by the next.
#include <nlohmann/json.hpp>
#include <random>

#include "store/commit.h"
#include "store/names.h"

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
    Scan found;
    std::vector<Dated> ours;
    std::vector<Dated> plain;
    for (const Listed& entry : storage_->list(path_)) {
      const int64_t step = number_after(entry.name, kTrainerPrefix);
      const std::string folder = published_path(step);
      if (!entry.is_folder || join(path_, entry.name) != folder) continue;
      const std::vector<Listed> files = storage_->list(folder);
      const Listed* order = find_named(files, kTrainerOrderName);
      // The plain Trainer writes its state last.
      const Listed* last = order != nullptr ? order : find_named(files, kTrainerStateName);
      const uint64_t sequence = order != nullptr ? read_sequence(folder) : 0;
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

  Health look(const std::vector<Listed>& files) const override {
    if (has(files, kTrainerOrderName)) return has(files, kManifestName) ? Health::kGood : Health::kDamaged;
    return has(files, kTrainerStateName) ? Health::kGood : Health::kNotOurs;
  }

  std::string work_folder() const override { return hidden_->path(); }

  void recover() override {
    for (const Checkpoint& committed : hidden_->scan().named) {
      if (!has(storage_->list(committed.path), kTrainerOrderName)) upgrade(committed.path);
      publish(committed.path);
    }
    for (const Listed& entry : storage_->list(work_folder())) {
      if (entry.is_folder) remove_if_possible(join(work_folder(), entry.name));
    }
  }

  Draft begin(uint64_t sequence, int64_t step) override {
    const std::string draft = hidden_->begin(sequence, step).path;
    write_sequence(join(draft, kTrainerOrderName), sequence);
    return {draft, published_path(step)};
  }

  std::string commit(const std::string& draft, const std::function<void()>& write_manifest) override {
    return publish(hidden_->commit(draft, write_manifest));
  }

  void abandon(const std::string& draft) override { remove_tree(draft); }

  // With all that callbacks have added, as Trainer does it.
  void remove(const std::string& checkpoint) override {
    const std::string aside = move_aside(checkpoint);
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
    const auto file = storage_->open(join(folder, kTrainerOrderName));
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

  // Version 1 added the small files after the commit, and the order last, so Trainer's state may be cut
  // short here. The checkpoint holds a copy, which a resume writes out if the file is missing.
  void upgrade(const std::string& committed) {
    const std::string order = join(committed, kTrainerOrderName);
    const std::string draft = order + std::string(kDraftSuffix);
    storage_->remove_file(join(committed, kTrainerStateName));
    storage_->remove_file(draft);
    storage_->sync_folder(committed);
    write_sequence(draft, scan().last_sequence + 1);
    storage_->rename(draft, order);
    storage_->sync_folder(committed);
  }

  std::string publish(const std::string& committed) {
    const std::string name = committed.substr(work_folder().size());
    std::string published = published_path(number_after(name, "-step-"));
    const bool replaces = has(storage_->list(path_), published.substr(path_.size() + 1));
    const std::string aside = replaces ? move_aside(published) : "";
    storage_->rename(committed, published);
    storage_->sync_folder(path_);
    storage_->sync_folder(work_folder());
    if (replaces) remove_if_possible(aside);
    return published;
  }

  std::string move_aside(const std::string& checkpoint) {
    std::random_device random;
    std::string aside = formatted("{}/scratch-{:08x}{:08x}", work_folder(), random(), random());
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
    const size_t slash = path.rfind('/');
    const std::vector<Listed> siblings = storage_->list(path.substr(0, slash));
    if (const Listed* entry = find_named(siblings, path.substr(slash + 1))) remove_entry(path, *entry);
  }

  void remove_entry(const std::string& path, const Listed& entry) {
    if (!entry.is_folder || entry.is_link) return storage_->remove_file(path);
    for (const Listed& child : storage_->list(path)) remove_entry(join(path, child.name), child);
    storage_->remove_folder(path);
  }

  const std::unique_ptr<CommitStrategy> hidden_;
};

}  // namespace

std::unique_ptr<CommitStrategy> commit_for_trainer(std::shared_ptr<Storage> storage, std::string path) {
  return std::make_unique<ForTrainer>(std::move(storage), std::move(path));
}

}  // namespace tidemill::store

// The part of a Reader that follows a checkpoint's differences to its bases.
#include <numeric>

#include "base/fail.h"
#include "store/reader.h"

namespace tidemill::store {
namespace {

// Far more than a writer stacks. It ends a chain that leads back to itself.
constexpr size_t kMostBases = 256;

// Null if there is no checkpoint, or another.
std::unique_ptr<Reader> open_if(const std::shared_ptr<Storage>& storage, const std::string& folder,
                                FileIdentity origin) {
  try {
    std::unique_ptr<Reader> reader = Reader::open_folder(storage, folder);
    const std::optional<Manifest>& manifest = reader->manifest();
    if (manifest && manifest->origin == origin) return reader;
  } catch (const Gone&) {
    // The caller goes on looking.
  }
  return nullptr;
}

}  // namespace

std::unique_ptr<Reader> Reader::find_base(const Base& base) const {
  const std::string parent = folder_of(path_);
  if (auto reader = open_if(storage_, join(parent, base.name), base.origin)) return reader;
  if (storage_->renames()) {  // This folder may be a link, such as `best`, from somewhere else.
    if (auto reader = open_if(storage_, join(path_, "../" + base.name), base.origin)) return reader;
  }
  expect_unchanged();
  for (const Listed& sibling : storage_->list_folders(parent)) {
    if (sibling.name == name_of(path_) || sibling.name.ends_with(kDraftSuffix)) continue;
    try {
      if (auto reader = open_if(storage_, join(parent, sibling.name), base.origin)) return reader;
    } catch (const OutOfDescriptors&) {
      throw;
    } catch (const Error&) {
      // Any folder may lie beside a checkpoint.
    }
  }
  return nullptr;
}

template <typename Kind>
void Reader::fail_for_its_base(const std::string& cause) const {
  const Reader* first = this;
  for (const Reader* each = this; each != nullptr; each = each->dependent_) {
    each->expect_unchanged();
    first = each;
  }
  fail<Kind>("cannot read {}: it is stored as differences, and {}", first->path_, cause);
}

Reader* Reader::base() {
  if (base_ || !manifest_ || !manifest_->base) return base_.get();
  if (depth_ == kMostBases)
    fail_for_its_base(formatted("its chain passes the limit of {} bases", kMostBases));
  open_files_->close();  // The process may have no descriptor left for another manifest.
  std::unique_ptr<Reader> found;
  try {
    found = find_base(*manifest_->base);
  } catch (const CorruptionError& error) {
    fail_for_its_base(formatted("a base is damaged: {}", error.what()));
  }
  if (!found) {
    fail_for_its_base<MissingBase>(
        formatted("it needs the checkpoint {}, which is not in {}; copy that one too, or make this one whole "
                  "where it came from, with `tidemill convert` or `tidemill export`",
                  manifest_->base->name, folder_of(path_)));
  }
  found->open_files_ = open_files_;
  found->dependent_ = this;
  found->depth_ = depth_ + 1;
  base_ = std::move(found);
  return base_.get();
}

std::span<const Layer> Reader::layers(size_t rank, const TensorEntry& entry) {
  if (const auto known = layers_.find(&entry); known != layers_.end()) return known->second;
  if (entry.dropped) {
    fail("cannot read {} from {}: keep_weights has thinned that checkpoint to its weights", entry.name,
         path_);
  }
  std::vector<Layer> layers{{&rank_file(rank), &entry}};
  std::vector<uint64_t> open(entry.chunks.size());  // The tiles whose chains go on.
  std::iota(open.begin(), open.end(), 0);
  for (Reader* reader = this;;) {
    const TensorEntry& last = *layers.back().entry;
    std::erase_if(open, [&](uint64_t tile) { return last.chunks[tile].form == ChunkForm::kOwn; });
    if (open.empty()) return layers_[&entry] = std::move(layers);
    if (!manifest_) fail("cannot read {}: it holds differences, so give its checkpoint's folder", path_);
    Reader* base = reader->base();
    const RankFile* file = base != nullptr && rank < base->ranks() ? &base->rank_file(rank) : nullptr;
    const TensorEntry* below = file != nullptr ? file->counterpart(entry) : nullptr;
    if (below == nullptr) reader->fail_for_its_base(formatted("its base lacks {}", entry.name));
    layers.push_back({file, below});
    reader = base;
  }
}

}  // namespace tidemill::store

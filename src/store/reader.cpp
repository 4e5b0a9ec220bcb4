#include "store/reader.h"

#include "base/fail.h"
#include "store/commit.h"
#include "store/names.h"
#include "store/other_formats.h"

namespace tidemill::store {
namespace {

// Runs `parse`, and puts the path in front of any error without changing whether it means damage.
template <typename Parse>
auto naming(const std::string& path, const Parse& parse) {
  try {
    return parse();
  } catch (const CorruptionError& error) {
    fail<CorruptionError>("cannot read {}: {}", path, error.what());
  } catch (const Error& error) {
    if (std::string_view(error.what()).find(path) != std::string_view::npos) throw;
    fail("cannot read {}: {}", path, error.what());
  }
}

std::unique_ptr<ReadFile> open_member(Storage& storage, const std::string& path) {
  try {
    return storage.open(path);
  } catch (const NotFound&) {
    fail<CorruptionError>("cannot read {}: the file is missing", path);
  }
}

std::pair<Manifest, FileIdentity> parse_manifest(Storage& storage, const std::string& folder,
                                                 std::string_view name = kManifestName) {
  const std::string path = join(folder, name);
  const auto file = open_member(storage, path);
  return naming(path, [&] {
    const Container container = read_container(*file, FileKind::kManifest);
    Manifest manifest = decode_manifest(container.index);
    if (manifest.token.empty()) manifest.origin = container.identity;
    return std::pair(std::move(manifest), container.identity);
  });
}

// Call it while an Error is being handled.
[[noreturn]] void rethrow_as_the_checkpoints_fault() {
  try {
    throw;
  } catch (const CorruptionError&) {
    throw;
  } catch (const OutOfDescriptors&) {
    throw;
  } catch (const Error& error) {
    throw Unreadable(error.what());
  }
}

bool is_pruned(const std::shared_ptr<Storage>& storage, const std::string& folder) {
  try {
    const Health health = usual_commit(storage, folder_of(folder))->look(folder, storage->list(folder));
    return !is_committed(health) && (health != Health::kNotOurs || parse_checkpoint_name(name_of(folder)));
  } catch (const Error&) {
    rethrow_as_the_checkpoints_fault();
  }
}

[[noreturn]] void fail_as_pruned(const std::string& checkpoint) {
  fail<Gone>("cannot read {}: that checkpoint has been pruned, or was never finished", checkpoint);
}

}  // namespace

class Reader::Member : public ReadFile {
 public:
  Member(Reader& reader, size_t rank, uint64_t size) : reader_(reader), rank_(rank), size_(size) {}

  uint64_t size() const override { return size_; }

  ConstBytes read(uint64_t offset, size_t size, Buffer& scratch) const override {
    ConstBytes bytes;
    reader_.use_file(rank_, [&](const ReadFile& file) { bytes = file.read(offset, size, scratch); });
    return bytes;
  }

 private:
  Reader& reader_;
  size_t rank_;
  uint64_t size_;
};

const TensorEntry* RankFile::counterpart(const TensorEntry& other) const {
  const auto first = entry_by_name.find(other.name);
  if (first == entry_by_name.end()) return nullptr;
  for (const TensorEntry& entry : std::span(index.tensors).subspan(first->second)) {
    if (entry.name == other.name && entry.dtype == other.dtype && entry.box == other.box &&
        entry.tiling == other.tiling) {
      return entry.dropped ? nullptr : &entry;
    }
  }
  return nullptr;
}

Manifest read_manifest(Storage& storage, const std::string& folder, std::string_view name) {
  return parse_manifest(storage, folder, name).first;
}

bool has_files_of(const Manifest& manifest, const std::vector<Listed>& files) {
  std::unordered_map<std::string, uint64_t> sizes;
  for (const Listed& file : files) sizes[file.name] = file.size;
  for (size_t rank = 0; rank < manifest.files.size(); ++rank) {
    if (sizes[rank_file_name(rank, manifest.token)] != manifest.files[rank].size) return false;
  }
  return true;
}

bool looks_whole(Storage& storage, const std::string& folder, const std::vector<Listed>& files) {
  try {
    return has_files_of(read_manifest(storage, folder), files);
  } catch (const CorruptionError&) {
    return false;
  }
}

std::unique_ptr<Reader> Reader::open_file(std::shared_ptr<Storage> storage, const std::string& path) {
  std::unique_ptr<Reader> reader(new Reader(std::move(storage), path));
  const auto open = [&] {
    try {
      return reader->storage_->open(path);
    } catch (const NotFound&) {
      if (parse_checkpoint_name(name_of(path))) fail_as_pruned(path);
      throw;
    }
  };
  // On an object store, a file that is replaced meanwhile can look damaged. It then differs each time.
  std::optional<FileIdentity> failed_before;
  for (int attempt = 1; reader->files_.empty(); ++attempt) {
    reader->open_files_->use(0, open, [&](const ReadFile& file) {
      try {
        reader->identity_ = {file.size(), 0};
        reader->identity_ = read_identity(file);
        naming(path, [&] { refuse_other_format(file); });
        reader->files_.push_back(reader->parse(0, file));
      } catch (const Error&) {
        if (attempt == 10 || std::exchange(failed_before, reader->identity_) == reader->identity_) throw;
      }
    });
    if (reader->files_.empty()) reader->close();
  }
  return reader;
}

std::unique_ptr<Reader> Reader::open_folder(std::shared_ptr<Storage> storage, const std::string& folder) {
  std::unique_ptr<Reader> reader(new Reader(std::move(storage), folder));
  // A second attempt, because the checkpoint may have been committed or replaced during the first.
  for (bool last = false; !reader->manifest_; last = true) {
    try {
      std::tie(reader->manifest_, reader->identity_) = parse_manifest(*reader->storage_, folder);
    } catch (const Error&) {
      if (is_pruned(reader->storage_, folder)) fail_as_pruned(folder);
      if (last) rethrow_as_the_checkpoints_fault();
    }
  }
  reader->files_.resize(reader->manifest_->files.size());
  for (const TensorPieces& tensor : reader->manifest_->shared) reader->shared_.emplace(tensor.name, &tensor);
  return reader;
}

void Reader::expect_unchanged() const {
  try {
    if (read_identity(*storage_->open(manifest_ ? join(path_, kManifestName) : path_)) == identity_) return;
  } catch (const NotFound&) {
    fail<Gone>("cannot read {}: it was {} while it was being read", path_, manifest_ ? "pruned" : "removed");
  } catch (const Error&) {
    if (!manifest_) throw;
    rethrow_as_the_checkpoints_fault();
  }
  fail<Gone>("cannot read {}: it was replaced while it was being read", path_);
}

std::string Reader::file_path(size_t rank) const {
  return manifest_ ? join(path_, rank_file_name(rank, manifest_->token)) : path_;
}

// The first time, `parse` compares the file, and has more to say of one that differs.
std::unique_ptr<ReadFile> Reader::open_rank(size_t rank) const {
  auto file = open_member(*storage_, file_path(rank));
  if (files_[rank] && read_identity(*file) != (manifest_ ? manifest_->files[rank] : identity_)) {
    fail<CorruptionError>("cannot read {}: it is not the file that the manifest names", file_path(rank));
  }
  return file;
}

void Reader::use_file(size_t rank, const std::function<void(const ReadFile&)>& action) {
  try {
    open_files_->use(
        depth_ << 32 | rank, [&] { return open_rank(rank); }, action);
  } catch (const Error&) {
    expect_unchanged();
    if (!manifest_) throw;
    rethrow_as_the_checkpoints_fault();
  }
}

std::unique_ptr<RankFile> Reader::parse(size_t rank, const ReadFile& file) {
  auto parsed = std::make_unique<RankFile>();
  parsed->path = file_path(rank);
  parsed->file = std::make_unique<Member>(*this, rank, file.size());
  parsed->index = naming(parsed->path, [&] {
    const Container container = read_container(file, FileKind::kTensors);
    if (manifest_ && container.identity != manifest_->files[rank]) {
      fail<CorruptionError>("it is not the file that the manifest names");
    }
    return decode_index(container.index, container.index_offset);
  });
  for (size_t i = 0; i < parsed->index.tensors.size(); ++i) {
    parsed->entry_by_name.emplace(parsed->index.tensors[i].name, i);
  }
  return parsed;
}

std::optional<int64_t> Reader::step() const {
  return manifest_ ? std::optional(manifest_->step) : std::nullopt;
}

const RankFile& Reader::rank_file(size_t rank) {
  if (rank >= ranks()) fail("{} has no rank {}: it was saved by {}", path_, rank, ranks());
  if (!files_[rank]) use_file(rank, [&](const ReadFile& file) { files_[rank] = parse(rank, file); });
  return *files_[rank];
}

TensorPieces Reader::find(const std::string& name, size_t rank) {
  const RankFile& file = rank_file(rank);
  if (const auto own = file.entry_by_name.find(name); own != file.entry_by_name.end()) {
    const TensorEntry& entry = file.index.tensors[own->second];
    if (!entry.shared || !manifest_) {
      return {name, entry.dtype, entry.global_shape, {{uint32_t(rank), own->second, entry.box}}};
    }
  }
  const auto shared = shared_.find(name);
  if (shared != shared_.end()) return *shared->second;
  fail("{} holds no tensor {}", path_, name);
}

std::vector<TensorPieces> Reader::list(size_t rank) {
  const RankFile& file = rank_file(rank);
  std::vector<TensorPieces> tensors;
  tensors.reserve(file.index.tensors.size());
  for (const TensorEntry& entry : file.index.tensors) tensors.push_back(find(entry.name, rank));
  if (!manifest_) return tensors;
  for (const TensorPieces& tensor : manifest_->shared) {
    if (!file.entry_by_name.contains(tensor.name)) tensors.push_back(tensor);
  }
  return tensors;
}

const TensorEntry& Reader::entry_of(const TensorPieces& tensor, const Piece& piece) {
  const RankFile& file = rank_file(piece.rank);
  if (piece.entry < file.index.tensors.size()) {
    const TensorEntry& entry = file.index.tensors[piece.entry];
    if (entry.name == tensor.name && entry.dtype == tensor.dtype && entry.box == piece.box) return entry;
  }
  fail<CorruptionError>("cannot read {}: it lacks the part of {} that the manifest names", file.path,
                        tensor.name);
}

bool Reader::is_dropped(const TensorPieces& tensor, size_t rank) {
  if (tensor.pieces.empty()) return false;
  const auto own = std::ranges::find(tensor.pieces, rank, &Piece::rank);
  return entry_of(tensor, own != tensor.pieces.end() ? *own : tensor.pieces[0]).dropped;
}

}  // namespace tidemill::store

#include "store/reader.h"

#include "base/fail.h"
#include "store/names.h"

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

std::unique_ptr<RankFile> parse_file(const std::string& path, std::unique_ptr<ReadFile> file,
                                     const FileIdentity* expected) {
  return naming(path, [&] {
    const Container container = read_container(*file, FileKind::kTensors);
    if (expected != nullptr && container.identity != *expected) {
      fail<CorruptionError>("it is not the file that the manifest names");
    }
    auto parsed = std::make_unique<RankFile>();
    parsed->path = path;
    parsed->file = std::move(file);
    parsed->index = decode_index(container.index, container.index_offset);
    for (size_t i = 0; i < parsed->index.tensors.size(); ++i) {
      parsed->entry_by_name.emplace(parsed->index.tensors[i].name, i);
    }
    return parsed;
  });
}

}  // namespace

Manifest read_manifest(Storage& storage, const std::string& folder) {
  const std::string path = join(folder, kManifestName);
  const auto file = open_member(storage, path);
  return naming(path, [&] { return decode_manifest(read_container(*file, FileKind::kManifest).index); });
}

std::unique_ptr<Reader> Reader::open_file(std::shared_ptr<Storage> storage, const std::string& path) {
  std::unique_ptr<Reader> reader(new Reader(std::move(storage), path));
  reader->files_.push_back(parse_file(path, reader->storage_->open(path), nullptr));
  return reader;
}

std::unique_ptr<Reader> Reader::open_folder(std::shared_ptr<Storage> storage, const std::string& folder) {
  std::unique_ptr<Reader> reader(new Reader(std::move(storage), folder));
  const Manifest& manifest = reader->manifest_.emplace(read_manifest(*reader->storage_, folder));
  reader->files_.resize(manifest.files.size());
  for (const TensorPieces& tensor : manifest.shared) reader->shared_.emplace(tensor.name, &tensor);
  return reader;
}

std::optional<int64_t> Reader::step() const {
  return manifest_ ? std::optional(manifest_->step) : std::nullopt;
}

const RankFile& Reader::rank_file(size_t rank) {
  if (rank >= ranks()) fail("{} has no rank {}: it was saved by {}", path_, rank, ranks());
  if (!files_[rank]) {
    const std::string path = join(path_, rank_file_name(rank));
    files_[rank] = parse_file(path, open_member(*storage_, path), &manifest_->files[rank]);
  }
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

}  // namespace tidemill::store

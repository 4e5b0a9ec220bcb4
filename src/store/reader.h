// Opens one file, or one checkpoint's folder, and finds its tensors. A rank's file is opened when first
// needed, and only some stay open. One thread at a time; what it returns lives as long as the reader, and any
// thread may use that.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "store/index.h"
#include "store/manifest.h"
#include "store/names.h"
#include "store/open_files.h"
#include "store/storage.h"

namespace tidemill::store {

// What was being read has been pruned or replaced. That is neither damage nor a fault.
class Gone : public Error {
 public:
  using Error::Error;
};

// A checkpoint that may be sound cannot be read: its storage fails, or it has a newer format.
class Unreadable : public Error {
 public:
  using Error::Error;
};

// A checkpoint that may be sound is stored as differences from one that is not there.
class MissingBase : public CorruptionError {
 public:
  using CorruptionError::CorruptionError;
};

struct RankFile {
  std::string path;
  std::unique_ptr<ReadFile> file;  // It opens the real one again when it has to.
  Index index;
  std::unordered_map<std::string_view, uint64_t> entry_by_name;

  // The first entry with the same name, dtype, box and tiles as another file's, unless it was dropped.
  const TensorEntry* counterpart(const TensorEntry& other) const;
};

// A stored piece of a tensor, in a checkpoint or in one of its bases.
struct Layer {
  const RankFile* file;
  const TensorEntry* entry;
};

// Errors name the file. A missing manifest is CorruptionError.
Manifest read_manifest(Storage& storage, const std::string& folder, std::string_view name = kManifestName);

// Whether `files` has the ranks' files, with the sizes that the manifest gives.
bool has_files_of(const Manifest& manifest, const std::vector<Listed>& files);

// Whether a checkpoint's manifest is sound, and its `files` have the sizes that it gives. Reads no chunk.
bool looks_whole(Storage& storage, const std::string& folder, const std::vector<Listed>& files);

class Reader {
 public:
  static std::unique_ptr<Reader> open_file(std::shared_ptr<Storage> storage, const std::string& path);
  static std::unique_ptr<Reader> open_folder(std::shared_ptr<Storage> storage, const std::string& folder);

  Reader(const Reader&) = delete;
  Reader& operator=(const Reader&) = delete;

  const std::string& path() const { return path_; }
  // Empty for a lone file.
  std::optional<int64_t> step() const;
  const std::optional<Manifest>& manifest() const { return manifest_; }
  size_t ranks() const { return files_.size(); }
  const RankFile& rank_file(size_t rank);

  // The tensor that `rank` saved under this name, with the pieces of other ranks if it is shared.
  TensorPieces find(const std::string& name, size_t rank);
  // Every tensor that `find` gives this rank.
  std::vector<TensorPieces> list(size_t rank);
  // Checked against what the manifest says of it.
  const TensorEntry& entry_of(const TensorPieces& tensor, const Piece& piece);

  // Whether thinning took its values. It asks `rank`'s own file if that holds a piece, so as to open no
  // other.
  bool is_dropped(const TensorPieces& tensor, size_t rank);
  // An entry of that rank's file, and then its counterpart in each base that one of its chunks leads to.
  // Throws CorruptionError if a base is missing, and Error if the entry was dropped.
  std::span<const Layer> layers(size_t rank, const TensorEntry& entry);
  // Null for a checkpoint that stands alone. Throws CorruptionError if it is missing.
  Reader* base();

  // Throws Gone if the file or checkpoint is no longer the one that was opened. The reader asks this itself
  // when it fails, but a store without versions may also hand out the chunks of a file's successor.
  void expect_unchanged() const;
  // Closes every file. A later read opens it again.
  void close() { open_files_->close(); }

 private:
  class Member;

  Reader(std::shared_ptr<Storage> storage, std::string path)
      : storage_(std::move(storage)),
        path_(std::move(path)),
        open_files_(std::make_shared<OpenFiles>(storage_->most_open_files())) {}

  // In bases.cpp.
  std::unique_ptr<Reader> find_base(const Base& base) const;
  template <typename Kind = CorruptionError>
  [[noreturn]] void fail_for_its_base(const std::string& cause) const;

  std::string file_path(size_t rank) const;
  std::unique_ptr<ReadFile> open_rank(size_t rank) const;
  // Any thread. Sorts failures into Gone, CorruptionError and Unreadable.
  void use_file(size_t rank, const std::function<void(const ReadFile&)>& action);
  std::unique_ptr<RankFile> parse(size_t rank, const ReadFile& file);

  std::shared_ptr<Storage> storage_;
  std::string path_;
  FileIdentity identity_;                  // Of the lone file, or of the manifest.
  std::shared_ptr<OpenFiles> open_files_;  // Its bases' files count towards the same limit.
  std::optional<Manifest> manifest_;
  std::unordered_map<std::string_view, const TensorPieces*> shared_;
  std::vector<std::unique_ptr<RankFile>> files_;

  const Reader* dependent_ = nullptr;  // The reader whose base this is.
  size_t depth_ = 0;
  std::unique_ptr<Reader> base_;
  std::unordered_map<const TensorEntry*, std::vector<Layer>> layers_;
};

}  // namespace tidemill::store

// Opens one file, or one checkpoint's folder, and finds its tensors. A rank's file is opened when first
// needed. One thread at a time; what it returns lives as long as the reader, and any thread may use that.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "store/index.h"
#include "store/manifest.h"
#include "store/storage.h"

namespace tidemill::store {

struct RankFile {
  std::string path;
  std::unique_ptr<ReadFile> file;
  Index index;
  std::unordered_map<std::string_view, uint64_t> entry_by_name;
};

// Errors name the file. A missing manifest is CorruptionError.
Manifest read_manifest(Storage& storage, const std::string& folder);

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
  size_t ranks() const { return files_.size(); }
  const RankFile& rank_file(size_t rank);

  // The tensor that `rank` saved under this name, with the pieces of other ranks if it is shared.
  TensorPieces find(const std::string& name, size_t rank);
  // Every tensor that `find` gives this rank.
  std::vector<TensorPieces> list(size_t rank);
  // Checked against what the manifest says of it.
  const TensorEntry& entry_of(const TensorPieces& tensor, const Piece& piece);

 private:
  Reader(std::shared_ptr<Storage> storage, std::string path)
      : storage_(std::move(storage)), path_(std::move(path)) {}

  std::shared_ptr<Storage> storage_;
  std::string path_;
  std::optional<Manifest> manifest_;
  std::unordered_map<std::string_view, const TensorPieces*> shared_;
  std::vector<std::unique_ptr<RankFile>> files_;
};

}  // namespace tidemill::store

// The file that makes a folder of ranks' files one checkpoint. It names those files exactly, and says which
// rank holds each part of a shared tensor, so that a reader opens only the files it needs.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "store/box.h"
#include "store/container.h"

namespace tidemill::store {

struct Piece {
  uint32_t rank = 0;
  uint64_t entry = 0;  // In that rank's index.
  Box box;
};

struct TensorPieces {
  std::string name;
  DType dtype = DType::kUInt8;
  Shape shape;
  std::vector<Piece> pieces;
};

// The newer checkpoint that another one's differences are from.
struct Base {
  std::string name;  // Of its folder, when the differences were made. It is known by its origin.
  FileIdentity origin;

  bool operator==(const Base&) const = default;
};

struct Manifest {
  int64_t step = 0;
  std::vector<FileIdentity> files;  // By rank.
  std::vector<TensorPieces> shared;
  std::optional<double> metric;
  // Set by the last rewrite, whose files have it in their names. Empty for a checkpoint as it was saved.
  std::string token;
  // The identity of the manifest that was first committed. decode_manifest knows it only if there is a token.
  FileIdentity origin;
  std::optional<Base> base;
  bool thinned = false;
};

// The whole file.
std::string manifest_file(const Manifest& manifest);

std::string encode_manifest(const Manifest& manifest);
Manifest decode_manifest(std::string_view bytes);

// What one rank tells rank 0 once its file is durable.
struct RankReport {
  struct Shard {
    std::string name;
    DType dtype = DType::kUInt8;
    Shape global_shape;
    Box box;
    std::optional<uint64_t> entry;  // Empty for a replica that another rank stores.
    uint64_t digest = 0;            // Of the values.
  };

  int64_t step = 0;
  FileIdentity file;
  std::vector<Shard> shards;
};

std::string encode_report(const RankReport& report);

// Throws, naming the tensor and ranks, unless replicas agree and the shards of each tensor make it whole.
Manifest merge_reports(std::span<const std::string> reports);

}  // namespace tidemill::store

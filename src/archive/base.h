// The tensors that an archive's differences are from. They lie uncompressed in files outside the archive.
#pragma once

#include <map>
#include <memory>
#include <string>

#include "archive/batches.h"
#include "codec/difference.h"
#include "store/storage.h"

namespace tidemill::archive {

// Row-major bytes in a file, which is open only while it is read.
struct BaseTensor {
  std::shared_ptr<store::Storage> storage;
  std::string path;
  uint64_t offset = 0;
  uint64_t bytes = 0;
};

// By the position of the tensor that each is the base of.
using Bases = std::map<size_t, BaseTensor>;

std::vector<size_t> positions_needing_a_base(std::span<const store::TensorEntry> entries);

// The 128-bit XXH3 of each tensor's bytes, in hex.
std::vector<std::string> hash_tensors(const std::vector<BaseTensor>& tensors, size_t threads,
                                      const Progress& progress = nullptr);

// Reads as much of a base tensor at once as a batch can use. One thread at a time.
class BaseReader {
 public:
  // The base's values for one of the batch's tiles, which is of `entry`. They last until the next call.
  codec::TileBytes read(const BaseTensor& base, const store::TensorEntry& entry, const Batch& batch,
                        const PlacedTile& tile);

 private:
  Buffer scratch_;
  std::string path_;
  uint64_t offset_ = 0;
  ConstBytes held_;
};

}  // namespace tidemill::archive

// Streams files out of an archive, which outlives it. One thread at a time calls it.
#pragma once

#include <deque>

#include "archive/base.h"
#include "archive/batches.h"
#include "store/reader.h"

namespace tidemill::archive {

class Unpacker {
 public:
  // The caller has checked the hashes of `bases`, so a result that fails its checksum counts as damage.
  explicit Unpacker(const store::RankFile& archive, size_t threads = 0, Bases bases = {});
  Unpacker(const Unpacker&) = delete;

  // Writes the bytes of `count` tensors, from number `first` on, and makes the file durable.
  void extract(size_t first, size_t count, store::WriteFile& out, const Progress& progress = nullptr);

  // Decodes every chunk, and returns a message for each tensor that is damaged. Of a tensor whose base was
  // not given, the differences are checked as stored bytes only.
  std::vector<std::string> verify(const Progress& progress = nullptr);

 private:
  struct Worker {
    codec::Decoder decoder;
    codec::DifferenceDecoder differences;
    BaseReader base;
    Buffer in;
    Buffer out;
  };

  // `first` is the number of the tensor that the batch's tiles count from. Returns each tile's stored bytes.
  std::vector<ConstBytes> read(size_t first, const Batch& batch, Worker& worker) const;
  // Into the worker's `out`. Returns false if the tile needs a base that was not given.
  bool decode(size_t first, const Batch& batch, const PlacedTile& tile, ConstBytes stored,
              Worker& worker) const;

  const store::RankFile& archive_;
  const Bases bases_;
  std::deque<Worker> workers_;
};

}  // namespace tidemill::archive

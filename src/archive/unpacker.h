// Streams files out of an archive, which outlives it. One thread at a time calls it.
#pragma once

#include "archive/batches.h"
#include "store/reader.h"

namespace tidemill::archive {

class Unpacker {
 public:
  explicit Unpacker(const store::RankFile& archive, size_t threads = 0);
  Unpacker(const Unpacker&) = delete;

  // Writes the bytes of `count` tensors, from number `first` on, and makes the file durable.
  void extract(size_t first, size_t count, store::WriteFile& out, const Progress& progress = nullptr);

 private:
  struct Worker {
    codec::Decoder decoder;
    Buffer in;
    Buffer out;
  };

  void decode(std::span<const store::TensorEntry> entries, const Batch& batch, Worker& worker) const;

  const store::RankFile& archive_;
  std::vector<Worker> workers_;
};

}  // namespace tidemill::archive

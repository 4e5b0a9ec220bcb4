// A volume together with the buffers through which checkpoints, loading and exporting reach its arrays.
// Thread-safe once it is open. It must outlive the arrays, and they the backings that it makes.
#pragma once

#include <memory>
#include <optional>

#include "offload/read_cache.h"
#include "offload/write_buffer.h"
#include "snapshot/host_tensor.h"

namespace tidemill::offload {

class Disk {
 public:
  explicit Disk(const std::vector<std::string>& folders, uint64_t most_spare_bytes = UINT64_MAX)
      : volume(folders, most_spare_bytes) {}

  // After the last array is made: reserves the space, and buffers that suit the largest block as float32.
  void open(uint64_t largest_block_bytes);

  // Some bytes of an array, as elements of that size. Saves take snapshots of it, even if it is in memory.
  std::shared_ptr<snapshot::Backing> backing(Array& array, uint64_t offset, uint64_t bytes,
                                             size_t element_bytes);

  ReadCache& reads() { return *reads_; }
  WriteBuffer& writes() { return *writes_; }

  Volume volume;

 private:
  std::optional<ReadCache> reads_;
  std::optional<WriteBuffer> writes_;
};

}  // namespace tidemill::offload

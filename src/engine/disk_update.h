// AdamW for blocks whose moments, and perhaps more, are on disk. A block is cut into stripes, each of them
// whole segments in every array. Several workers each read a stripe, check and update it, and write it back,
// so some keep the disk busy while others compute. It owns their buffers. One thread calls it at a time.
#pragma once

#include "base/mutex.h"
#include "engine/block.h"

namespace tidemill::engine {

class DiskUpdate {
 public:
  // `threads` of the workers may compute at once.
  explicit DiskUpdate(size_t threads) : idle_cores_(threads) {}

  // Makes the buffers large enough for this block.
  void make_room_for(const Block& block, bool gradient_on_disk);
  // The result is Block::update's, bit for bit. If this throws, some of the stripes have been updated.
  void run(Block& block, const AdamWStep& step, offload::Array& gradient);

 private:
  class Core;

  void update_stripe(Block& block, const AdamWStep& step, offload::Array& gradient, size_t stripe,
                     std::byte* frames);

  size_t workers_ = 0;
  size_t worker_bytes_ = 0;
  Buffer frames_;

  Mutex mutex_;
  Condition core_freed_;
  size_t idle_cores_ GUARDED_BY(mutex_);
};

}  // namespace tidemill::engine

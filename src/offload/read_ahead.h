// Reads arrays from disk before they are needed, and uploads them. Only the training thread calls it.
#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <vector>

#include "device/device.h"
#include "offload/io_threads.h"
#include "offload/ring.h"

namespace tidemill::offload {

class ReadAhead {
 public:
  // `wait` is how the training thread waits for the disk, so that the caller can time it.
  ReadAhead(size_t layer_bytes, std::function<void(const Done&)> wait);

  Bytes memory() const { return ring_.memory(); }

  // Announces an upload of the array's first bytes. `await_update` blocks until they may be read.
  void expect(Array& array, size_t bytes, const std::function<void()>& await_update);
  // Uploads come in the order in which they were announced. No byte is sent before it has passed its check.
  void upload(const Array& array, Bytes to, device::Stream& stream);
  // Drops whatever is still announced. The stream must be idle.
  void reset() noexcept;

 private:
  struct Piece {
    Array* array;
    uint64_t offset;
    size_t bytes;
    std::function<void()> await_update;
    size_t slot = 0;
    Done read = {};
  };

  void start_reads();

  const Ring ring_;
  const std::function<void(const Done&)> wait_;
  // The first `started_` have a slot in the ring.
  std::deque<Piece> pieces_;
  size_t started_ = 0;
  size_t next_slot_ = 0;
  // For each slot, the end of the last upload from it.
  std::vector<std::shared_ptr<device::Event>> uploaded_;
  IoThreads threads_;  // Last, so that they end before the ring goes.
};

}  // namespace tidemill::offload

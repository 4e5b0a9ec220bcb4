// Takes arrays from the device, and writes them to disk in the background. Only the training thread calls it.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "device/device.h"
#include "offload/io_threads.h"
#include "offload/ring.h"

namespace tidemill::offload {

// Starts to fill `to` with an array's bytes from that offset on. They are there once the event has passed, or
// at once without one.
using Fetch = std::function<std::shared_ptr<device::Event>(uint64_t offset, Bytes to)>;

class WriteBehind {
 public:
  // Sees each piece when it has arrived, on any thread.
  using Inspect = std::function<void(uint64_t offset, ConstBytes piece)>;

  // `wait` is how the training thread waits for the disk, so that the caller can time it.
  WriteBehind(size_t layer_bytes, std::function<void(const Done&)> wait);

  Bytes memory() const { return ring_.memory(); }

  // Returns the writes, which alone know whether they failed.
  std::vector<Done> write(Array& array, const Fetch& fetch, const Inspect& inspect);
  // Until every write has ended, well or not.
  void drain() const;

 private:
  const Ring ring_;
  const std::function<void(const Done&)> wait_;
  // For each slot of the ring, the last write from it.
  std::vector<Done> written_;
  size_t next_slot_ = 0;
  IoThreads threads_;  // Last, so that they end before the ring goes.
};

}  // namespace tidemill::offload

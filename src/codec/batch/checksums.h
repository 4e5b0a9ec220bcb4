// The content checksums of any number of tiles on a device, taken in one stream's order while the host goes
// on. It needs none of a codec's scratch, so it may run beside one. One thread at a time may use it.
#pragma once

#include <span>

#include "codec/batch/backend.h"
#include "codec/batch/task.h"

namespace tidemill::codec {

class Checksums {
 public:
  explicit Checksums(device::Device& device) : device_(device) {}
  ~Checksums();

  // Call it on the thread that drives the device: its memory may have to grow, which waits for the whole
  // device. Throws device::OutOfMemory, or an Error if a kernel is refused.
  void queue(std::span<const EncodeTask> tasks, const Backend& backend, device::Stream& stream);
  // As content_checksum gives it, once the stream has passed that work.
  uint64_t operator[](size_t task) const { return jobs()[task].checksum >> 8; }

 private:
  Job* jobs() const { return reinterpret_cast<Job*>(table_.data()); }
  void make_room(size_t table_bytes, size_t gather_bytes);

  device::Device& device_;
  // The jobs, and after them the Gathers of those that have one.
  Buffer table_;
  device::Memory pinning_;
  // A copy of the table, and after it room to collect the tiles that are not contiguous.
  device::Memory memory_;
  size_t gather_bytes_ = 0;
  std::shared_ptr<device::Event> done_;
};

}  // namespace tidemill::codec

// What some tensors on one device held at a point in the caller's stream, by which a write around the fence
// shows: the checksum of each tile if the device can run the kernels, and a sample of each tensor in any
// case. It is reused, because unpinning and freeing wait for the whole device. One thread at a time may use
// it.
#pragma once

#include <optional>
#include <unordered_map>
#include <vector>

#include "codec/batch/checksums.h"
#include "snapshot/request.h"

namespace tidemill::snapshot {

class DeviceWitness {
 public:
  explicit DeviceWitness(device::Device& device) : device_(device), checksums_(device) {}

  // Only queues work, on the thread that drives the device. The rest may be called once the stream has passed
  // that work, and while the sources live. Without `kernels`, it takes only the samples.
  void note(std::vector<const Source*> sources, const codec::Backend* kernels, device::Stream& stream);

  std::optional<uint64_t> checksum(const Source& source, uint32_t tile) const;
  // A hash of all that was noted of one tensor.
  uint64_t digest(const Source& source) const;
  // Samples again and waits. Gives a tensor that has changed, or null.
  const Source* resample(device::Stream& stream);

 private:
  struct Noted {
    size_t position = 0;
    size_t first_checksum = 0;
    size_t checksums = 0;
  };

  void queue_checksums(const codec::Backend& kernels, device::Stream& stream);
  void queue_samples(bool again, device::Stream& stream);
  Bytes sample(size_t position, bool again) const;

  device::Device& device_;
  std::vector<const Source*> sources_;
  std::unordered_map<const Source*, Noted> noted_;
  codec::Checksums checksums_;
  Buffer samples_;
  device::Memory pinning_;
};

}  // namespace tidemill::snapshot

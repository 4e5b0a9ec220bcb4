// What lasts from one save of a device's tensors to the next: its side streams, its codec, and the witnesses
// that show a write around the fence. The device lane's thread calls `begin` and `read`, and the thread that
// saves calls the rest.
#pragma once

#include <atomic>
#include <deque>
#include <memory>
#include <vector>

#include "snapshot/device_pass.h"

namespace tidemill::snapshot {

class DeviceReader {
 public:
  // A point in the caller's stream, what the lazy tensors held at that point, and the codec if the
  // device can have one.
  struct Mark {
    std::shared_ptr<device::Event> event = nullptr;
    std::shared_ptr<DeviceWitness> witness = nullptr;
    std::shared_ptr<codec::DeviceCodec> codec = nullptr;
  };

  DeviceReader(DeviceIndex index, std::shared_ptr<device::Device> device, CodecOptions codec, bool check);
  ~DeviceReader();

  // Only queues work on the caller's stream; the host does not wait for it. Whatever may wait for the whole
  // device (loading the kernels, allocating) happens here, the first time, and never on the lane.
  Mark mark(const Capture& capture);

  std::unique_ptr<DevicePass> begin(Capture& capture, const Mark& mark);
  // Reads this device's chunks of the set. On return, even by an exception, their live memory is free.
  void read(DevicePass& pass, Capture& capture, Capture::SetId set, const Mark& mark);

  // Waits for the caller's stream, and sets the digests of the request's lazy tensors on this device.
  void digest(const Request& request, std::span<uint64_t> digests);

  device::Device& device() const { return *device_; }

 private:
  struct Reused {
    explicit Reused(device::Device& device) : witness(device) {}

    DeviceWitness witness;
    std::atomic<bool> in_use = false;
  };

  std::unique_ptr<device::Stream> caller_stream(const Request& request) const;
  bool watches(const Source& source) const { return source.lazy && source.tensor.view.device == index_; }
  void prepare(const Capture& capture);
  // Null if the request has no lazy tensor here.
  std::shared_ptr<DeviceWitness> note(const Request& request, device::Stream& stream);

  const DeviceIndex index_;
  const std::shared_ptr<device::Device> device_;
  const codec::DeviceCodecOptions options_;
  const std::unique_ptr<device::Stream> kernels_;
  const std::unique_ptr<device::Stream> link_;
  // Both are reused, because freeing device memory and unpinning wait for the whole device.
  std::unique_ptr<codec::DeviceCodec> codec_;
  std::deque<Reused> witnesses_;
  // Marks that are alive. While there is one, the lane may be using the codec and the streams.
  std::atomic<size_t> marks_ = 0;
};

}  // namespace tidemill::snapshot

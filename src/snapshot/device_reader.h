// What lasts from one save of a device's tensors to the next: its side streams, its codec, and room for the
// samples that show a write around the fence. The thread that saves calls `mark`, and the device lane's
// thread calls the rest.
#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "snapshot/device_pass.h"

namespace tidemill::snapshot {

class DeviceReader {
 public:
  struct Samples;
  // A point in the caller's stream, samples of the lazy tensors' values at that point, and the codec if the
  // device can have one.
  struct Mark {
    std::shared_ptr<device::Event> event = nullptr;
    std::shared_ptr<Samples> samples = nullptr;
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

  device::Device& device() const { return *device_; }

 private:
  std::vector<const Source*> watched(const Request& request) const;
  void prepare(const Capture& capture);
  void compare_samples(const Request& request, const Samples& samples);

  const DeviceIndex index_;
  const std::shared_ptr<device::Device> device_;
  const codec::DeviceCodecOptions options_;
  const std::unique_ptr<device::Stream> kernels_;
  const std::unique_ptr<device::Stream> link_;
  // Both are reused, because freeing device memory and unpinning wait for the whole device.
  std::unique_ptr<codec::DeviceCodec> codec_;
  std::vector<std::shared_ptr<Samples>> samples_;
  // Marks that are alive. While there is one, the lane may be using the codec and the streams.
  std::atomic<size_t> marks_ = 0;
};

}  // namespace tidemill::snapshot

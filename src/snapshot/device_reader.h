// Reads one device's tensors into the staging pool on a side stream, encoding them there first if the
// device has memory to spare. The thread that saves calls `mark`, and
// the device lane's thread calls `read`.
#pragma once

#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "codec/device_codec.h"
#include "snapshot/capture.h"

namespace tidemill::snapshot {

class DeviceReader {
 public:
  struct Samples;
  // A point in the caller's stream, and samples of the lazy tensors' values at that point.
  struct Mark {
    std::shared_ptr<device::Event> event;
    std::shared_ptr<Samples> samples;
  };

  DeviceReader(DeviceIndex index, std::shared_ptr<device::Device> device, CodecOptions codec, bool check);
  ~DeviceReader();

  // Only queues work on the caller's stream; the host does not wait for it.
  Mark mark(const Request& request);

  // Stages this device's chunks of the set. On return, even by an exception, the stream is idle.
  void read(Capture& capture, Capture::SetId set, const Mark& mark);

  std::vector<std::string> take_warnings();

 private:
  class Packer;

  std::vector<const Source*> watched(const Request& request) const;
  void encode(Packer& packer, std::span<const codec::TileView> tiles);
  void copy_raw(Packer& packer, std::span<const codec::TileView> tiles);
  void compare_samples(const Request& request, const Samples& samples);

  const DeviceIndex index_;
  const std::shared_ptr<device::Device> device_;
  const codec::DeviceCodecOptions options_;
  // Both are reused, because freeing device memory and unpinning wait for the whole device.
  std::unique_ptr<codec::DeviceCodec> codec_;
  std::vector<std::shared_ptr<Samples>> samples_;

  std::mutex mutex_;
  std::vector<std::string> warnings_;

  const std::unique_ptr<device::Stream> stream_;
};

}  // namespace tidemill::snapshot

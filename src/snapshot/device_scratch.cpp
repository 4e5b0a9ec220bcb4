#include "snapshot/device_scratch.h"

#include <algorithm>

namespace tidemill::snapshot {

std::unique_ptr<codec::DeviceCodec> try_device_codec(device::Device& device, device::Stream& stream,
                                                     codec::DeviceCodecOptions options, uint64_t bytes) {
  try {
    codec::Backend backend = codec::backend_for(device, options.codec);
    options.scratch_bytes = std::min<uint64_t>(useful_scratch(backend, bytes), device.free_bytes() / 4);
    if (options.scratch_bytes >= codec::kMinDeviceScratch || !backend.launch) {
      auto codec = std::make_unique<codec::DeviceCodec>(device, stream, std::move(backend), options);
      return codec->trusted() ? std::move(codec) : nullptr;
    }
  } catch (const device::OutOfMemory&) {
    // The same as having too little free.
  }
  codec::warn_of_full(device);
  return nullptr;
}

}  // namespace tidemill::snapshot

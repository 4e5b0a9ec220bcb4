// Decides how much of a device's memory the codec may take.
#pragma once

#include <algorithm>
#include <memory>

#include "codec/device_codec.h"

namespace tidemill::snapshot {

// Takes at most options.scratch_bytes, and at most a quarter of what is free, since the caller's own work
// needs the rest more. Null if the device is too short of memory: the host then does the work.
inline std::unique_ptr<codec::DeviceCodec> try_device_codec(device::Device& device,
                                                            codec::DeviceCodecOptions options) {
  options.scratch_bytes = std::min<uint64_t>(options.scratch_bytes, device.free_bytes() / 4);
  if (options.scratch_bytes < codec::kMinDeviceScratch) return nullptr;
  try {
    return std::make_unique<codec::DeviceCodec>(device, options);
  } catch (const device::OutOfMemory&) {
    return nullptr;
  }
}

}  // namespace tidemill::snapshot

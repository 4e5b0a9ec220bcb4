// Decides how much of a device's memory the codec may take.
#pragma once

#include <memory>

#include "codec/device_codec.h"

namespace tidemill::snapshot {

// A codec with room to keep the device busy on tensors of that many bytes, but with at most a quarter of the
// free memory, since the caller's own work needs the rest more. Null, with a warning kept on the device, if
// it cannot run the kernels or is too short of memory: the host then does the work.
std::unique_ptr<codec::DeviceCodec> try_device_codec(device::Device& device, device::Stream& stream,
                                                     codec::DeviceCodecOptions options, uint64_t bytes);

// Whether such a codec would now get over twice this one's scratch, which repays a wait for the device.
bool could_be_much_larger(const codec::DeviceCodec& codec, device::Device& device, uint64_t bytes);

}  // namespace tidemill::snapshot

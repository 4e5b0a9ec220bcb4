#include "snapshot/device_scratch.h"

#include <algorithm>

namespace tidemill::snapshot {
namespace {

constexpr uint64_t kShareOfFree = 4;
// With less than this share of the useful scratch, so much of a GPU idles that raw copies would be faster.
constexpr uint64_t kLeastShareOfUseful = 4;

}  // namespace

std::unique_ptr<codec::DeviceCodec> try_device_codec(device::Device& device, device::Stream& stream,
                                                     codec::DeviceCodecOptions options, uint64_t bytes) {
  uint64_t least = codec::kMinDeviceScratch;
  try {
    codec::Backend backend = codec::backend_for(device, options.codec);
    const uint64_t useful = useful_scratch(backend, bytes);
    least = std::max(least, useful / kLeastShareOfUseful);
    options.scratch_bytes = std::min(useful, device.free_bytes() / kShareOfFree);
    if (options.scratch_bytes >= least || !backend.launch) {
      auto codec = std::make_unique<codec::DeviceCodec>(device, stream, std::move(backend), options);
      return codec->trusted() ? std::move(codec) : nullptr;
    }
  } catch (const device::OutOfMemory&) {
    // The same as having too little free.
  }
  codec::warn_of_full(device, kShareOfFree * least);
  return nullptr;
}

bool could_be_much_larger(const codec::DeviceCodec& codec, device::Device& device, uint64_t bytes) {
  const uint64_t twice = 2 * codec.scratch_bytes();
  return useful_scratch(codec.backend(), bytes) > twice && device.free_bytes() / kShareOfFree > twice;
}

}  // namespace tidemill::snapshot

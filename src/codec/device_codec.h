// Encodes and decodes tiles that live on a device, many at a time, so that only compressed bytes cross the
// link. The chunks are those of chunk.h. One thread at a time may use a DeviceCodec. Every call blocks that
// thread until its own work on the given stream is done, and never waits for the whole device.
//
// A GPU's kernels are checked against the host codec on first use. If that check or a later one fails, a
// warning is kept and the host codec does the work from then on; results are right either way.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "codec/blob.h"
#include "device/device.h"

namespace tidemill::codec {

struct Backend;

inline constexpr size_t kMinDeviceScratch = size_t{4} << 20;

struct DeviceCodecOptions {
  CodecOptions codec;
  // A batch takes three times its tiles' bytes. A large GPU needs 130 full tiles or more to be busy.
  size_t scratch_bytes = size_t{512} << 20;
  // Device memory, aligned to 256 bytes, to use instead of allocating. The caller keeps it alive.
  Bytes borrowed_scratch = {};
  // Whether each chunk is decoded and checked on the device before it counts.
  bool verify = true;
};

class DeviceCodec {
 public:
  // Throws device::OutOfMemory if the scratch cannot be had. The device must outlive this.
  DeviceCodec(device::Device& device, const DeviceCodecOptions& options);
  // For tests, which run the CUDA kernels under emulation.
  DeviceCodec(device::Device& device, const DeviceCodecOptions& options, Backend backend);
  ~DeviceCodec();

  // Encodes as many of the leading tiles as the scratch holds, at least one, and returns their chunks' sizes.
  // Each live byte is read once, and none after the return. The chunks last until the next encode or decode.
  std::vector<size_t> encode(std::span<const TileView> tiles, device::Stream& stream);

  // Copies chunks first, first + 1, ... of that batch to host memory, which should be pinned.
  void download(size_t first, std::span<std::byte* const> to, device::Stream& stream);

  // Decodes any number of chunks from host memory into their tiles. Throws as Decoder::decode does; damage is
  // reported only once the host codec agrees.
  void decode(std::span<const ConstBytes> chunks, std::span<const TileView> tiles, device::Stream& stream);

  // Those since the last call.
  std::vector<std::string> take_warnings();

 private:
  class State;
  std::unique_ptr<State> state_;
};

// tidemill::compress and decompress for a tensor on the codec's device.
size_t compress(DeviceCodec& codec, const TensorView& tensor, Bytes out, device::Stream& stream);
void decompress(DeviceCodec& codec, ConstBytes blob, const TensorView& tensor, device::Stream& stream);

}  // namespace tidemill::codec

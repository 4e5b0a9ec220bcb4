// Puts stored chunks into one device's tensors, by way of pinned memory. The device decodes what it can, and
// the host the rest. Each thread of a restore has its own.
#pragma once

#include <memory>
#include <vector>

#include "codec/device_codec.h"
#include "snapshot/read_chunks.h"

namespace tidemill::snapshot {

class DeviceWriter {
 public:
  explicit DeviceWriter(device::Device& device);
  ~DeviceWriter();

  // The tile is written by the time `flush` returns. The chunk must last until then.
  void add(const ChunkRead& chunk, const codec::TileView& tile);
  // The chunk's values, for the caller to upload on `stream` before its next call.
  const std::byte* decode_on_host(const ChunkRead& chunk);
  device::Stream& stream() const { return *stream_; }
  void flush();

 private:
  std::byte* take(size_t bytes);

  const Buffer memory_;
  const device::Memory pinning_;
  const std::unique_ptr<device::Stream> stream_;
  const std::unique_ptr<codec::DeviceCodec> codec_;
  TileReader reader_;
  size_t used_ = 0;
  // What the device has yet to decode.
  std::vector<const ChunkRead*> reads_;
  std::vector<ConstBytes> chunks_;
  std::vector<codec::TileView> tiles_;
};

}  // namespace tidemill::snapshot

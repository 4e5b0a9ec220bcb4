#include "snapshot/device_writer.h"

#include <cstring>

#include "codec/batch/transfer.h"
#include "snapshot/device_scratch.h"

namespace tidemill::snapshot {
namespace {

constexpr size_t kAlignment = 16;
// One read's chunks, and what aligning them adds.
constexpr size_t kPinnedBytes = kLargestRead + (size_t{64} << 10);

}  // namespace

DeviceWriter::DeviceWriter(device::Device& device)
    : memory_(kPinnedBytes),
      pinning_(device.pin(memory_.bytes())),
      stream_(device.make_stream()),
      // Decoding takes a quarter of the room that encoding does, so this holds a read at a ratio of up to 3.
      codec_(try_device_codec(device, *stream_, {}, kLargestRead / 2)) {}

DeviceWriter::~DeviceWriter() {
  codec::drain(*stream_);
}

std::byte* DeviceWriter::take(size_t bytes) {
  if (used_ + bytes > memory_.size()) flush();
  return memory_.data() + std::exchange(used_, used_ + round_up(bytes, kAlignment));
}

void DeviceWriter::add(const ChunkRead& chunk, const codec::TileView& tile) {
  chunk.check_identity();
  const size_t row_bytes = tile.shape.row_bytes();
  if (!codec_ || chunk.is_difference() || !codec_->decodes(chunk.bytes)) {
    stream_->upload({tile.data, decode_on_host(chunk), row_bytes, tile.shape.rows, tile.stride, row_bytes});
    return;
  }
  std::byte* pinned = take(chunk.bytes.size());
  std::memcpy(pinned, chunk.bytes.data(), chunk.bytes.size());
  reads_.push_back(&chunk);
  chunks_.emplace_back(pinned, chunk.bytes.size());
  tiles_.push_back(tile);
}

const std::byte* DeviceWriter::decode_on_host(const ChunkRead& chunk) {
  const codec::ChunkShape shape = chunk.entry->shape_of(chunk.tile());
  std::byte* values = take(shape.bytes());
  reader_.decode(chunk, values, shape.row_bytes());
  return values;
}

void DeviceWriter::flush() {
  if (std::exchange(used_, 0) == 0) return;
  if (reads_.empty()) return stream_->synchronize();
  const std::vector<const ChunkRead*> reads = std::exchange(reads_, {});
  try {
    codec_->decode(std::exchange(chunks_, {}), std::exchange(tiles_, {}));
  } catch (const Error&) {
    // To name the file and the tensor.
    for (const ChunkRead* chunk : reads)
      reader_.decode(*chunk, memory_.data(), chunk->entry->shape_of(chunk->tile()).row_bytes());
    throw;
  }
}

}  // namespace tidemill::snapshot

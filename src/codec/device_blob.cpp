#include "codec/device_blob.h"

#include <algorithm>

#include "base/fail.h"
#include "base/machine.h"
#include "base/parallel.h"
#include "codec/batch/transfer.h"

namespace tidemill::codec {
namespace {

// Tiles that a device without kernels hands over at a time.
constexpr size_t kRawBatch = 64;

// Appends chunks to a blob in order, whether the device or the host encoded them.
class BlobFiller {
 public:
  BlobFiller(DeviceCodec& codec, const TensorView& tensor, Bytes out, size_t threads)
      : codec_(codec), out_(out), blob_(tensor, out), end_(blob_.header_bytes()), encoders_(threads) {
    for (const TileView& tile : view_tiles(tensor, blob_.tiling())) tasks_.push_back({tile});
  }

  size_t fill() {
    while (done_ < tasks_.size()) codec_.trusted() ? add_batch() : add_raw_batch();
    blob_.finish();
    return end_;
  }

 private:
  using Chunk = std::vector<std::byte>;

  void add_batch() {
    if (codec_.start(0, std::span(tasks_).subspan(done_)) == 0) return;
    const std::vector<Output> outputs = codec_.finish(0);
    std::vector<TileView> left;
    for (size_t i = 0; i < outputs.size(); ++i) {
      const ChunkShape shape = tasks_[done_ + i].tile.shape;
      if (outputs[i].form == Form::kValues)
        left.push_back({shape, const_cast<std::byte*>(outputs[i].bytes.data()), shape.row_bytes()});
    }
    const std::vector<Chunk> chunks = encode_on_host(left);
    auto chunk = chunks.begin();
    std::vector<ConstBytes> placed;
    drained(codec_.stream(), [&] {
      for (const Output& output : outputs) {
        if (output.form == Form::kValues) {
          placed.push_back(append(*chunk++));
          continue;
        }
        const Bytes home = take(output.bytes.size());
        codec_.stream().download({home.data(), output.bytes.data(), home.size()});
        placed.emplace_back(home);
      }
    });
    codec_.stream().synchronize();
    for (size_t i = 0; i < outputs.size(); ++i) {
      if (!arrived_whole(placed[i], outputs[i].form, outputs[i].checksum))
        fail("cannot compress: the tensor was damaged on its way from the GPU; check the GPU and its driver");
      blob_.add(done_++, placed[i]);
    }
  }

  void add_raw_batch() {
    std::vector<TileView> tiles;
    for (size_t i = done_; i < std::min(tasks_.size(), done_ + kRawBatch); ++i)
      tiles.push_back(tasks_[i].tile);
    for (const Chunk& chunk : encode_on_host(tiles)) blob_.add(done_++, append(chunk));
  }

  std::vector<Chunk> encode_on_host(std::span<const TileView> tiles) {
    std::vector<Chunk> chunks(tiles.size());
    parallel_for(tiles.size(), encoders_.size(), [&](size_t i, size_t worker) {
      const auto& [shape, data, stride] = tiles[i];
      Chunk values(shape.bytes());
      codec_.stream().download(
          {values.data(), data, shape.row_bytes(), shape.rows, shape.row_bytes(), stride});
      codec_.stream().synchronize();
      if (!encoders_[worker]) encoders_[worker].emplace(codec_.options());
      chunks[i].resize(shape.bytes() + kMaxChunkOverhead);
      chunks[i].resize(encoders_[worker]->encode(shape, values.data(), shape.row_bytes(), chunks[i]));
    });
    return chunks;
  }

  Bytes take(size_t size) { return out_.subspan(std::exchange(end_, end_ + size), size); }

  ConstBytes append(const Chunk& chunk) {
    const Bytes home = take(chunk.size());
    std::copy(chunk.begin(), chunk.end(), home.begin());
    return home;
  }

  DeviceCodec& codec_;
  const Bytes out_;
  const BlobWriter blob_;
  size_t end_;
  std::vector<std::optional<Encoder>> encoders_;
  std::vector<EncodeTask> tasks_;
  size_t done_ = 0;
};

}  // namespace

size_t compress(DeviceCodec& codec, const TensorView& tensor, Bytes out, size_t threads) {
  return BlobFiller(codec, tensor, out, threads > 0 ? threads : available_cores()).fill();
}

void decompress(DeviceCodec& codec, ConstBytes blob, const TensorView& tensor) {
  const BlobReader reader(blob);
  reader.check_target(tensor);
  codec.decode(reader.chunks, view_tiles(tensor, reader.tiling));
}

}  // namespace tidemill::codec

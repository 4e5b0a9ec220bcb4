#include "codec/device_codec.h"

#include <algorithm>

#include "base/fail.h"
#include "codec/batch/batch.h"
#include "codec/batch/self_check.h"
#include "codec/batch/transfer.h"
#include "codec/elements.h"
#include "codec/kernels.h"

namespace tidemill::codec {
namespace {

// Copies that are still queued when an error unwinds would touch memory that the caller is about to free.
template <typename Body>
auto drained(device::Stream& stream, const Body& body) {
  try {
    return body();
  } catch (...) {
    stream.synchronize();
    throw;
  }
}

}  // namespace

class DeviceCodec::State {
 public:
  State(device::Device& device, const DeviceCodecOptions& options, Backend backend)
      : options_(options),
        backend_(std::move(backend)),
        index_(device.index()),
        encoder_(options.codec),
        owned_(options.borrowed_scratch.empty() ? device.allocate(options.scratch_bytes) : device::Memory()),
        scratch_(owned_ ? Bytes(owned_.get(), options.scratch_bytes) : options.borrowed_scratch) {
    if (scratch_.size() < kMinDeviceScratch || reinterpret_cast<uintptr_t>(scratch_.data()) % 256 != 0) {
      fail("the codec needs {} bytes of device scratch, aligned to 256; it has {}", kMinDeviceScratch,
           scratch_.size());
    }
  }

  std::vector<size_t> encode(std::span<const TileView> tiles, device::Stream& stream) {
    chunks_.clear();
    if (tiles.empty()) return {};
    if (!trusted(stream)) return {encode_on_host(tiles[0], stream)};

    batch_.encode(tiles, options_.codec, options_.verify, stream);
    std::vector<size_t> sizes;
    for (const Job& job : batch_.jobs()) {
      if (job.intact && !job.wants_zstd) {
        chunks_.push_back({{job.chunk, job.chunk_bytes}, {}});
        sizes.push_back(job.chunk_bytes);
        continue;
      }
      // A chunk that nvCOMP could not inflate went unchecked, which proves no fault.
      if (!job.intact && !job.wants_zstd) distrust("encoded a chunk that does not decode");
      const ChunkShape shape = tiles[sizes.size()].shape;
      sizes.push_back(encode_on_host({shape, job.copy, shape.row_bytes()}, stream));
    }
    return sizes;
  }

  void download(size_t first, std::span<std::byte* const> to, device::Stream& stream) {
    if (first + to.size() > chunks_.size())
      fail("the batch has {} chunks, not {}", chunks_.size(), first + to.size());
    for (size_t i = 0; i < to.size(); ++i) {
      const Chunk& chunk = chunks_[first + i];
      if (chunk.on_host.empty()) stream.download({to[i], chunk.on_device.data(), chunk.on_device.size()});
      std::copy(chunk.on_host.begin(), chunk.on_host.end(), to[i]);
    }
    stream.synchronize();
  }

  void decode(std::span<const ConstBytes> chunks, std::span<const TileView> tiles, device::Stream& stream) {
    if (chunks.size() != tiles.size())
      fail("cannot decode {} chunks into {} tiles", chunks.size(), tiles.size());
    chunks_.clear();
    for (size_t done = 0; done < tiles.size();) {
      if (!trusted(stream)) {
        decode_on_host(chunks[done], tiles[done], stream);
        ++done;
        continue;
      }
      batch_.decode(chunks.subspan(done), tiles.subspan(done), stream);
      for (const Job& job : batch_.jobs()) {
        if (!job.intact) decode_on_host(chunks[done], tiles[done], stream);
        if (!job.intact && !job.wants_zstd && job.chunk_bytes > 0)
          distrust("failed to decode an intact chunk");
        ++done;
      }
    }
  }

  std::vector<std::string> warnings;

 private:
  struct Chunk {
    ConstBytes on_device;
    std::vector<std::byte> on_host;
  };

  bool trusted(device::Stream& stream) {
    Trust& trust = *backend_.trust;
    const std::scoped_lock lock(trust.checking);
    if (!backend_.launch) {
      distrust("cannot run this build's kernels, which need compute capability 8.0 and a recent driver");
    } else if (!trust.checked && !passes_self_check(backend_, scratch_, stream)) {
      distrust("failed the codec's self-check");
    }
    trust.checked = true;
    return !trust.lost;
  }

  void distrust(std::string_view fault) {
    if (backend_.trust->lost.exchange(true)) return;
    warnings.push_back(formatted(
        "{} {}, so the host now compresses for it. No data was lost, but check this GPU and its driver.",
        index_ == kHost ? "the CPU device" : formatted("cuda:{}", index_), fault));
  }

  size_t encode_on_host(const TileView& tile, device::Stream& stream) {
    const Grid grid = grid_of(tile.shape);
    std::byte* values = values_.reserve(grid.bytes());
    stream.download({values, tile.data, grid.row_bytes(), grid.rows, grid.row_bytes(), tile.stride});
    stream.synchronize();
    const Bytes room{chunk_.reserve(grid.bytes() + kMaxChunkOverhead), grid.bytes() + kMaxChunkOverhead};
    const size_t size = encoder_.encode(tile.shape, values, grid.row_bytes(), room);
    chunks_.push_back({{}, {room.data(), room.data() + size}});
    return size;
  }

  void decode_on_host(ConstBytes chunk, const TileView& tile, device::Stream& stream) {
    const Grid grid = grid_of(tile.shape);
    std::byte* values = values_.reserve(grid.bytes());
    decoder_.decode(chunk, tile.shape, values, grid.row_bytes());
    stream.upload({tile.data, values, grid.row_bytes(), grid.rows, tile.stride, grid.row_bytes()});
    stream.synchronize();
  }

  DeviceCodecOptions options_;
  Backend backend_;
  DeviceIndex index_;
  Encoder encoder_;
  Decoder decoder_;
  device::Memory owned_;
  Bytes scratch_;
  Batch batch_{backend_, scratch_};
  std::vector<Chunk> chunks_;
  Scratch<std::byte> values_;
  Scratch<std::byte> chunk_;
};

DeviceCodec::DeviceCodec(device::Device& device, const DeviceCodecOptions& options)
    : DeviceCodec(device, options, backend_for(device, options.codec)) {}

DeviceCodec::DeviceCodec(device::Device& device, const DeviceCodecOptions& options, Backend backend)
    : state_(std::make_unique<State>(device, options, std::move(backend))) {}

DeviceCodec::~DeviceCodec() = default;

std::vector<size_t> DeviceCodec::encode(std::span<const TileView> tiles, device::Stream& stream) {
  return drained(stream, [&] { return state_->encode(tiles, stream); });
}

void DeviceCodec::download(size_t first, std::span<std::byte* const> to, device::Stream& stream) {
  drained(stream, [&] { state_->download(first, to, stream); });
}

void DeviceCodec::decode(std::span<const ConstBytes> chunks, std::span<const TileView> tiles,
                         device::Stream& stream) {
  drained(stream, [&] { state_->decode(chunks, tiles, stream); });
}

std::vector<std::string> DeviceCodec::take_warnings() {
  return std::exchange(state_->warnings, {});
}

size_t compress(DeviceCodec& codec, const TensorView& tensor, Bytes out, device::Stream& stream) {
  const BlobWriter blob(tensor, out);
  const std::vector<TileView> tiles = view_tiles(tensor, blob.tiling());
  size_t end = blob.header_bytes();
  for (size_t done = 0; done < tiles.size();) {
    const std::vector<size_t> sizes = codec.encode(std::span(tiles).subspan(done), stream);
    std::vector<std::byte*> homes;
    homes.reserve(sizes.size());
    for (const size_t size : sizes) homes.push_back(&out[std::exchange(end, end + size)]);
    codec.download(0, homes, stream);
    for (size_t i = 0; i < sizes.size(); ++i) blob.add(done++, {homes[i], sizes[i]});
  }
  blob.finish();
  return end;
}

void decompress(DeviceCodec& codec, ConstBytes blob, const TensorView& tensor, device::Stream& stream) {
  const BlobReader reader(blob);
  reader.check_target(tensor);
  codec.decode(reader.chunks, view_tiles(tensor, reader.tiling), stream);
}

}  // namespace tidemill::codec

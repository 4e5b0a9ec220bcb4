#include "snapshot/device_reader.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "snapshot/device_scratch.h"

namespace tidemill::snapshot {
namespace {

constexpr size_t kStagedAlignment = 16;

void download_samples(device::Stream& stream, const std::vector<const Source*>& sources, std::byte* out) {
  for (const Source* source : sources) {
    const SamplePoints points(source->tensor.view);
    const size_t size = element_size(source->tensor.view.dtype);
    if (points.count > 0)
      stream.download({out, source->tensor.address(0), size, points.count, size, points.spacing * size});
    out += SamplePoints::kMaxBytes;
  }
}

}  // namespace

// Pinned room for two samples of each tensor: one from when it was saved, one from after it was read.
struct DeviceReader::Samples {
  Samples(device::Device& device, size_t tensors)
      : capacity(tensors),
        memory(2 * tensors * SamplePoints::kMaxBytes),
        pinning(try_pin(device, memory.bytes())) {}

  std::byte* before() const { return memory.data(); }
  std::byte* after() const { return memory.data() + memory.size() / 2; }

  size_t capacity;
  Buffer memory;
  device::Memory pinning;
  std::atomic<bool> in_use = false;
};

// Gives a run of chunks their places in pinned blocks, and stages each block once it is filled.
class DeviceReader::Packer {
 public:
  // Copies chunks first, first + 1, ... of a call to `pack` to these places, and waits until they are there.
  using Fetch = std::function<void(size_t first, std::span<std::byte* const> to)>;

  Packer(const std::shared_ptr<device::Device>& device, Capture& capture, std::span<const ChunkId> ids)
      : device_(device), capture_(capture), ids_(ids) {}

  // Takes the next sizes.size() chunks of the run.
  void pack(std::span<const size_t> sizes, bool encoded, const Fetch& fetch) {
    StagingPool& pool = capture_.pool();
    for (size_t first = 0; first < sizes.size();) {
      if (!block_ || used_ + sizes[first] > pool.block_bytes()) {
        block_ = nullptr;
        block_ = pool.acquire(StagingPool::kDevice, false, [&] { return capture_.failed(); });
        capture_.throw_if_failed();
        pool.pin(block_, device_);
        used_ = 0;
      }
      std::vector<std::byte*> places;
      for (size_t i = first; i < sizes.size() && used_ + sizes[i] <= pool.block_bytes(); ++i) {
        places.push_back(block_.get() + std::exchange(used_, used_ + round_up(sizes[i], kStagedAlignment)));
      }
      fetch(first, places);
      for (std::byte* place : places)
        capture_.stage({ids_[packed_++], {place, sizes[first++]}, encoded, block_});
    }
  }

 private:
  const std::shared_ptr<device::Device>& device_;
  Capture& capture_;
  std::span<const ChunkId> ids_;
  size_t packed_ = 0;
  Block block_;
  size_t used_ = 0;
};

DeviceReader::DeviceReader(DeviceIndex index, std::shared_ptr<device::Device> device, CodecOptions codec,
                           bool check)
    : index_(index),
      device_(std::move(device)),
      options_{.codec = codec, .verify = check},
      stream_(device_->make_stream()) {}

DeviceReader::~DeviceReader() = default;

std::vector<const Source*> DeviceReader::watched(const Request& request) const {
  std::vector<const Source*> sources;
  for (const Source& source : request.sources) {
    if (source.lazy && source.tensor.view.device == index_) sources.push_back(&source);
  }
  return sources;
}

DeviceReader::Mark DeviceReader::mark(const Request& request) {
  const auto handle = request.streams.find(index_);
  const auto caller = device_->caller_stream(handle == request.streams.end() ? 0 : handle->second);
  Mark mark;
  if (const auto sources = watched(request); !sources.empty()) {
    auto found = std::find_if(samples_.begin(), samples_.end(), [&](const std::shared_ptr<Samples>& samples) {
      return !samples->in_use && samples->capacity >= sources.size();
    });
    if (found == samples_.end()) {
      found = samples_.insert(found, std::make_shared<Samples>(*device_, std::bit_ceil(sources.size())));
    }
    (*found)->in_use = true;
    mark.samples = {found->get(), [](Samples* samples) { samples->in_use = false; }};
    download_samples(*caller, sources, mark.samples->before());
  }
  mark.event = caller->record();
  return mark;
}

void DeviceReader::read(Capture& capture, Capture::SetId set, const Mark& mark) {
  std::vector<ChunkId> ids;
  std::vector<codec::TileView> tiles;
  for (const ChunkId id : capture.chunks(set)) {
    const TensorView& view = capture.request().sources[id.source].tensor.view;
    if (view.device != index_) continue;
    ids.push_back(id);
    tiles.push_back(codec::view_tile(view, capture.tiling(id.source), id.tile));
  }
  if (ids.empty()) return;
  if (!codec_) {
    codec::DeviceCodecOptions options = options_;
    options.scratch_bytes =
        std::min(options.scratch_bytes, 3 * capture.raw_bytes() + codec::kMinDeviceScratch);
    codec_ = try_device_codec(*device_, options);
  }

  Packer packer(device_, capture, ids);
  try {
    stream_->wait(mark.event);
    codec_ ? encode(packer, tiles) : copy_raw(packer, tiles);
    if (set == Capture::kLazyOnDevice) compare_samples(capture.request(), *mark.samples);
  } catch (...) {
    stream_->synchronize();  // Before the packer's block can be given to somebody else.
    throw;
  }
}

void DeviceReader::encode(Packer& packer, std::span<const codec::TileView> tiles) {
  while (!tiles.empty()) {
    const std::vector<size_t> sizes = codec_->encode(tiles, *stream_);
    packer.pack(sizes, true, [&](size_t first, auto to) { codec_->download(first, to, *stream_); });
    tiles = tiles.subspan(sizes.size());
  }
  const std::lock_guard lock(mutex_);
  for (std::string& warning : codec_->take_warnings()) warnings_.push_back(std::move(warning));
}

void DeviceReader::copy_raw(Packer& packer, std::span<const codec::TileView> tiles) {
  std::vector<size_t> sizes;
  for (const codec::TileView& tile : tiles) sizes.push_back(tile.shape.bytes());
  packer.pack(sizes, false, [&](size_t first, auto to) {
    for (size_t i = 0; i < to.size(); ++i) {
      const auto& [shape, data, stride] = tiles[first + i];
      stream_->download({to[i], data, shape.row_bytes(), shape.rows, shape.row_bytes(), stride});
    }
    stream_->synchronize();
  });
}

void DeviceReader::compare_samples(const Request& request, const Samples& samples) {
  const auto sources = watched(request);
  download_samples(*stream_, sources, samples.after());
  stream_->synchronize();
  for (size_t i = 0; i < sources.size(); ++i) {
    const TensorView& view = sources[i]->tensor.view;
    const size_t at = i * SamplePoints::kMaxBytes;
    const size_t size = SamplePoints(view).count * element_size(view.dtype);
    if (std::memcmp(samples.before() + at, samples.after() + at, size) != 0)
      Capture::throw_changed(sources[i]->name);
  }
}

std::vector<std::string> DeviceReader::take_warnings() {
  const std::lock_guard lock(mutex_);
  return std::exchange(warnings_, {});
}

}  // namespace tidemill::snapshot

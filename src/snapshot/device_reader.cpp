#include "snapshot/device_reader.h"

#include <algorithm>
#include <bit>
#include <cstring>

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
        pinning(device.pin(memory.bytes())) {}

  std::byte* before() const { return memory.data(); }
  std::byte* after() const { return memory.data() + memory.size() / 2; }

  size_t capacity;
  Buffer memory;
  device::Memory pinning;
  std::atomic<bool> in_use = false;
};

// Gives chunks their places in pinned blocks, and stages each block once the stream has filled it.
class DeviceReader::Packer {
 public:
  Packer(DeviceReader& reader, Capture& capture) : reader_(reader), capture_(capture) {}
  // Blocks must not return to the pool while copies into them are queued.
  ~Packer() {
    try {
      reader_.stream_->synchronize();
    } catch (const Error&) {
      // A stream that has failed copies no more.
    }
  }

  std::byte* place(ChunkId id, size_t size, bool encoded) {
    StagingPool& pool = capture_.pool();
    if (!block_ || used_ + size > pool.block_bytes()) {
      // The newest block stays in flight, so that the link is busy while the one before it is handed on.
      stage_in_flight();
      in_flight_ = std::exchange(filling_, {});
      landed_ = reader_.stream_->record();
      block_ = nullptr;
      block_ = pool.acquire(StagingPool::kDevice, false, [&] { return capture_.failed(); });
      capture_.throw_if_failed();
      pool.pin(block_, reader_.device_);
      used_ = 0;
    }
    std::byte* out = block_.get() + used_;
    used_ += round_up(size, kStagedAlignment);
    filling_.push_back({id, {out, size}, encoded, block_});
    return out;
  }

  void finish() {
    stage_in_flight();
    in_flight_ = std::exchange(filling_, {});
    landed_ = reader_.stream_->record();
    stage_in_flight();
  }

 private:
  void stage_in_flight() {
    if (landed_) landed_->synchronize();
    for (Captured& chunk : in_flight_) capture_.stage(std::move(chunk));
    in_flight_.clear();
  }

  DeviceReader& reader_;
  Capture& capture_;
  Block block_;
  size_t used_ = 0;
  std::vector<Captured> filling_;
  std::vector<Captured> in_flight_;
  std::shared_ptr<device::Event> landed_;
};

DeviceReader::DeviceReader(DeviceIndex index, std::shared_ptr<device::Device> device, CodecOptions, bool)
    : index_(index), device_(std::move(device)), stream_(device_->make_stream()) {}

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
  std::vector<ChunkId> chunks;
  for (const ChunkId id : capture.chunks(set)) {
    if (capture.request().sources[id.source].tensor.view.device == index_) chunks.push_back(id);
  }
  if (chunks.empty()) return;
  stream_->wait(mark.event);
  copy_raw(capture, chunks);
  if (set == Capture::kLazyOnDevice) compare_samples(capture.request(), *mark.samples);
}

void DeviceReader::copy_raw(Capture& capture, std::span<const ChunkId> chunks) {
  Packer packer(*this, capture);
  for (const ChunkId id : chunks) {
    const codec::Tiling& tiling = capture.tiling(id.source);
    const codec::Tile tile = tiling.tile(id.tile);
    const codec::ChunkShape shape = capture.shape(id);
    const LiveTensor& tensor = capture.request().sources[id.source].tensor;
    stream_->download({packer.place(id, shape.bytes(), false),
                       tensor.address(tile.row * tiling.cols + tile.col), shape.row_bytes(), shape.rows,
                       shape.row_bytes(), tiling.cols * element_size(shape.dtype)});
  }
  packer.finish();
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
  return {};
}

}  // namespace tidemill::snapshot

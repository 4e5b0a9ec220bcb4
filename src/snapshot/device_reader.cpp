#include "snapshot/device_reader.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "base/dtype.h"
#include "codec/batch/transfer.h"
#include "snapshot/device_scratch.h"

namespace tidemill::snapshot {
namespace {

void download_samples(device::Stream& stream, const std::vector<const Source*>& sources, std::byte* out) {
  for (const Source* source : sources) {
    const SamplePoints points(source->tensor);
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

DeviceReader::DeviceReader(DeviceIndex index, std::shared_ptr<device::Device> device, CodecOptions codec,
                           bool check)
    : index_(index),
      device_(std::move(device)),
      options_{.codec = codec, .verify = check},
      kernels_(device_->make_stream()),
      link_(device_->make_stream()) {}

DeviceReader::~DeviceReader() = default;

std::vector<const Source*> DeviceReader::watched(const Request& request) const {
  std::vector<const Source*> sources;
  for (const Source& source : request.sources) {
    if (source.lazy && source.tensor.view.device == index_) sources.push_back(&source);
  }
  return sources;
}

void DeviceReader::prepare(const Capture& capture) {
  uint64_t bytes = 0;
  uint64_t stored_bytes = 0;
  for (const Source& source : capture.request().sources) {
    if (source.tensor.view.device != index_) continue;
    const uint64_t size = byte_size(source.tensor.view.dtype, source.tensor.view.shape);
    bytes += size;
    stored_bytes += source.stored() ? size : 0;
  }
  if (marks_ == 0 && (!codec_ || !codec_->trusted() || could_be_much_larger(*codec_, *device_, bytes))) {
    codec_ = nullptr;
    codec_ = try_device_codec(*device_, *kernels_, options_, bytes);
  }
  capture.pool().pin_ahead(codec_ ? stored_bytes : bytes, device_);
}

DeviceReader::Mark DeviceReader::mark(const Capture& capture) {
  prepare(capture);
  const Request& request = capture.request();
  const auto handle = request.streams.find(index_);
  const auto caller = device_->caller_stream(handle == request.streams.end() ? 0 : handle->second);
  ++marks_;
  Mark mark{.codec = {codec_.get(), [this](codec::DeviceCodec*) { --marks_; }}};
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

std::unique_ptr<DevicePass> DeviceReader::begin(Capture& capture, const Mark& mark) {
  return std::make_unique<DevicePass>(device_, mark.codec.get(), *kernels_, *link_, capture);
}

void DeviceReader::read(DevicePass& pass, Capture& capture, Capture::SetId set, const Mark& mark) {
  std::vector<ChunkId> ids;
  std::ranges::copy_if(capture.chunks(set), std::back_inserter(ids), [&](ChunkId id) {
    return capture.request().sources[id.source].tensor.view.device == index_;
  });
  if (ids.empty()) return;
  pass.read(ids, mark.event);
  if (set == Capture::kLazyOnDevice) {
    compare_samples(capture.request(), *mark.samples);
  } else {
    kernels_->synchronize();
  }
}

void DeviceReader::compare_samples(const Request& request, const Samples& samples) {
  const auto sources = watched(request);
  codec::drained(*kernels_, [&] { download_samples(*kernels_, sources, samples.after()); });
  kernels_->synchronize();
  for (size_t i = 0; i < sources.size(); ++i) {
    const LiveTensor& tensor = sources[i]->tensor;
    const size_t at = i * SamplePoints::kMaxBytes;
    const size_t size = SamplePoints(tensor).count * element_size(tensor.view.dtype);
    if (std::memcmp(samples.before() + at, samples.after() + at, size) != 0)
      Capture::throw_changed(sources[i]->name);
  }
}

}  // namespace tidemill::snapshot

#include "snapshot/device_reader.h"

#include <algorithm>

#include "base/dtype.h"
#include "snapshot/device_scratch.h"

namespace tidemill::snapshot {

DeviceReader::DeviceReader(DeviceIndex index, std::shared_ptr<device::Device> device, CodecOptions codec,
                           bool check)
    : index_(index),
      device_(std::move(device)),
      options_{.codec = codec, .verify = check},
      kernels_(device_->make_stream()),
      link_(device_->make_stream()) {}

DeviceReader::~DeviceReader() = default;

std::unique_ptr<device::Stream> DeviceReader::caller_stream(const Request& request) const {
  const auto handle = request.streams.find(index_);
  return device_->caller_stream(handle == request.streams.end() ? 0 : handle->second);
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

std::shared_ptr<DeviceWitness> DeviceReader::note(const Request& request, device::Stream& stream) {
  std::vector<const Source*> sources;
  for (const Source& source : request.sources) {
    if (watches(source)) sources.push_back(&source);
  }
  if (sources.empty()) return nullptr;
  const auto found = std::ranges::find_if(witnesses_, [](const Reused& each) { return !each.in_use; });
  Reused& reused = found == witnesses_.end() ? witnesses_.emplace_back(*device_) : *found;
  reused.in_use = true;
  std::shared_ptr<DeviceWitness> witness(&reused.witness,
                                         [&reused](DeviceWitness*) { reused.in_use = false; });
  const bool has_kernels = codec_ && codec_->trusted();
  witness->note(std::move(sources), has_kernels ? &codec_->backend() : nullptr, stream);
  return witness;
}

DeviceReader::Mark DeviceReader::mark(const Capture& capture) {
  prepare(capture);
  const auto caller = caller_stream(capture.request());
  ++marks_;
  Mark mark{.codec = {codec_.get(), [this](codec::DeviceCodec*) { --marks_; }}};
  mark.witness = note(capture.request(), *caller);
  mark.event = caller->record();
  return mark;
}

void DeviceReader::digest(const Request& request, std::span<uint64_t> digests) {
  const auto caller = caller_stream(request);
  const std::shared_ptr<DeviceWitness> witness = note(request, *caller);
  caller->record()->synchronize();
  for (size_t i = 0; i < digests.size(); ++i) {
    if (watches(request.sources[i])) digests[i] = witness->digest(request.sources[i]);
  }
}

std::unique_ptr<DevicePass> DeviceReader::begin(Capture& capture, const Mark& mark) {
  return std::make_unique<DevicePass>(device_, mark.codec.get(), *kernels_, *link_, capture,
                                      mark.witness.get());
}

void DeviceReader::read(DevicePass& pass, Capture& capture, Capture::SetId set, const Mark& mark) {
  std::vector<ChunkId> ids;
  std::ranges::copy_if(capture.chunks(set), std::back_inserter(ids), [&](ChunkId id) {
    return capture.request().sources[id.source].tensor.view.device == index_;
  });
  if (ids.empty()) return;
  pass.read(ids, mark.event);
  if (set != Capture::kLazyOnDevice) return kernels_->synchronize();
  if (const Source* changed = mark.witness->resample(*kernels_)) Capture::throw_changed(changed->name);
}

}  // namespace tidemill::snapshot

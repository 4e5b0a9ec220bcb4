#include "codec/device_codec.h"

#include <algorithm>

#include "base/fail.h"
#include "codec/batch/self_check.h"
#include "codec/batch/transfer.h"
#include "codec/elements.h"
#include "codec/envelope.h"

namespace tidemill::codec {

size_t useful_scratch(const Backend& backend, uint64_t bytes) {
  return Batch::kScratchPerByte * std::min<uint64_t>(bytes, backend.resident_tiles * kMaxTileBytes) +
         kMinDeviceScratch;
}

void warn_of_full(device::Device& device, uint64_t needed_bytes) {
  device.warn_once(
      device::Trouble::kMemory,
      formatted("{} has too little free memory for tidemill's kernels, so its tensors are copied "
                "raw and compressed on the host, which is slower. Leave {} MiB of it free.",
                device.name(), ceil_div(needed_bytes, 1 << 20)));
}

DeviceCodec::DeviceCodec(device::Device& device, device::Stream& stream, Backend backend,
                         const DeviceCodecOptions& options)
    : device_(device), stream_(stream), backend_(std::move(backend)), options_(options) {
  if (!backend_.launch) {
    backend_.trust->kernels = Trust::kLost;
    device_.warn_once(device::Trouble::kKernels,
                      formatted("{} cannot run tidemill's kernels: {}. Its tensors are copied raw and "
                                "compressed on the host, which is slower.",
                                device_.name(), backend_.obstacle));
  }
  if (backend_.trust->kernels == Trust::kLost) return;

  scratch_ = options.borrowed_scratch;
  if (scratch_.empty()) {
    owned_ = device_.allocate(options.scratch_bytes);
    scratch_ = {owned_.get(), options.scratch_bytes};
  }
  if (scratch_.size() < kMinDeviceScratch || reinterpret_cast<uintptr_t>(scratch_.data()) % 256 != 0) {
    fail("the codec needs {} bytes of device scratch, aligned to 256; it has {}", kMinDeviceScratch,
         scratch_.size());
  }
  check_once();
  for (size_t slot = 0; slot < kSlots; ++slot) {
    const Batch& batch = batches_.emplace_back(backend_, scratch_, stream_, slot);
    if (owned_) pinned_tables_.push_back(device_.pin(batch.table()));
  }
}

void DeviceCodec::check_once() {
  Trust& trust = *backend_.trust;
  const MutexLock lock(trust.checking);
  if (trust.kernels == Trust::kUnchecked) {
    if (const auto fault = self_check(Codec::kAns, backend_, scratch_, stream_)) {
      distrust(formatted("failed the codec's self-check ({})", *fault));
    } else {
      trust.kernels = Trust::kSound;
    }
  }
  if (trusted() && backend_.nvcomp != nullptr && trust.nvcomp == Trust::kUnchecked) {
    const auto fault = self_check(Codec::kZstd, backend_, scratch_, stream_);
    trust.nvcomp = fault ? Trust::kLost : Trust::kSound;
    if (fault) {
      device_.warn_once(device::Trouble::kNvcomp,
                        formatted("nvCOMP does not work on {} ({}), so zstd runs on the host. Install the "
                                  "build of nvCOMP for this driver's version of CUDA.",
                                  device_.name(), *fault));
    }
  }
  if (trust.nvcomp != Trust::kSound) backend_.nvcomp = nullptr;
}

void DeviceCodec::distrust(std::string_view fault) {
  backend_.trust->kernels = Trust::kLost;
  device_.warn_once(
      device::Trouble::kKernels,
      formatted(
          "{} {}, so the host now compresses for it. No data was lost, but check this GPU and its driver.",
          device_.name(), fault));
}

size_t DeviceCodec::start(size_t slot, std::span<const EncodeTask> tasks) {
  Batch& batch = batches_.at(slot);
  return launched([&] { batch.encode(tasks, options_.codec, options_.verify); }) ? batch.size() : 0;
}

bool DeviceCodec::launched(const std::function<void()>& launch) {
  try {
    drained(stream_, launch);
    return true;
  } catch (const LaunchFailure& failure) {
    distrust(formatted("refused a kernel ({})", failure.what()));
    return false;
  }
}

std::vector<Output> DeviceCodec::finish(size_t slot) {
  Batch& batch = batches_.at(slot);
  batch.wait();
  std::vector<Output> outputs;
  outputs.reserve(batch.size());
  const std::byte* packed = batch.outputs().data();
  for (const Job& job : batch.jobs()) {
    const Form form = job.only_checksum ? Form::kChecksum : job.gives_chunk() ? Form::kChunk : Form::kValues;
    if (form == Form::kValues && !job.wants_zstd) distrust("encoded a chunk that does not decode");
    if (job.output_bytes() > job.grid.bytes() + kMaxChunkOverhead) {
      distrust("encoded a chunk of an impossible size");
      fail("{} encoded {} bytes as {}", device_.name(), job.grid.bytes(), job.output_bytes());
    }
    backend_.trust->encoded_tiles += form == Form::kChunk;
    outputs.push_back({form, {packed, job.output_bytes()}, job.checksum >> 8});
    packed += job.packed_bytes();
  }
  return outputs;
}

bool DeviceCodec::decodes(ConstBytes chunk) const {
  return trusted() && (backend_.nvcomp != nullptr || method_of(chunk) != Method::kZstd);
}

void DeviceCodec::decode(std::span<const ConstBytes> chunks, std::span<const TileView> tiles) {
  if (chunks.size() != tiles.size())
    fail("cannot decode {} chunks into {} tiles", chunks.size(), tiles.size());
  drained(stream_, [&] { decode_batches(chunks, tiles); });
}

void DeviceCodec::decode_batches(std::span<const ConstBytes> chunks, std::span<const TileView> tiles) {
  size_t done = 0;
  while (done < tiles.size() && trusted()) {
    Batch& batch = batches_[0];
    if (!launched([&] { batch.decode(chunks.subspan(done), tiles.subspan(done)); })) break;
    batch.wait();
    for (const Job& job : batch.jobs()) {
      if (!job.intact) decode_on_host(chunks[done], tiles[done]);
      if (!job.intact && !job.wants_zstd && job.chunk_bytes > 0) distrust("failed to decode an intact chunk");
      backend_.trust->decoded_tiles += job.intact;
      ++done;
    }
  }
  for (; done < tiles.size(); ++done) decode_on_host(chunks[done], tiles[done]);
}

void DeviceCodec::decode_on_host(ConstBytes chunk, const TileView& tile) {
  const Grid grid = grid_of(tile.shape);
  if (values_.size() == 0) values_ = Buffer(kMaxTileBytes);
  decoder_.decode(chunk, tile.shape, values_.data(), grid.row_bytes());
  stream_.upload({tile.data, values_.data(), grid.row_bytes(), grid.rows, tile.stride, grid.row_bytes()});
  stream_.synchronize();
}

bool arrived_whole(ConstBytes chunk, Form form, uint64_t checksum) {
  return chunk.size() >= kChunkHeaderBytes && content_checksum(chunk) == checksum &&
         (form != Form::kChunk || codec::checksum(chunk.subspan(8)) == chunk_checksum(chunk));
}

}  // namespace tidemill::codec

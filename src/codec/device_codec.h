// Encodes and decodes tiles that live on a device, many at a time, so that only compressed bytes cross the
// link. The chunks are those of chunk.h. One thread at a time may use a DeviceCodec. All its work goes to one
// stream, and once it is made it never waits for the whole device.
//
// A GPU's kernels are checked against the host codec on first use. If that check or a later one fails, the
// device keeps a warning and the codec is no longer `trusted`; results are right either way.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "codec/batch/backend.h"
#include "codec/batch/batch.h"

namespace tidemill::codec {

inline constexpr size_t kMinDeviceScratch = size_t{6} << 20;

// The scratch with which a batch of tensors of that many bytes fills the device.
size_t useful_scratch(const Backend& backend, uint64_t bytes);

// For a caller that found no room for the scratch.
void warn_of_full(device::Device& device, uint64_t needed_bytes);

struct DeviceCodecOptions {
  CodecOptions codec;
  size_t scratch_bytes = kMinDeviceScratch;
  // Device memory, aligned to 256 bytes, to use instead of allocating. The caller keeps it alive. The codec
  // then pins nothing either, since unpinning waits for the whole device, and so `start` blocks.
  Bytes borrowed_scratch = {};
  // Whether each chunk is decoded and checked on the device before it counts.
  bool verify = true;
};

class DeviceCodec {
 public:
  static constexpr size_t kSlots = Batch::kSlots;

  // Make it on the thread that drives the device: allocating and a kernel's first launch may wait for
  // whatever runs there. Throws device::OutOfMemory. The device and the stream must outlive this.
  DeviceCodec(device::Device& device, device::Stream& stream, Backend backend,
              const DeviceCodecOptions& options);

  // If not, `start` must not be called, and `decode` uses the host.
  bool trusted() const { return backend_.trust->kernels == Trust::kSound; }
  const Backend& backend() const { return backend_; }
  size_t scratch_bytes() const { return scratch_.size(); }
  CodecOptions options() const { return options_.codec; }
  device::Stream& stream() const { return stream_; }

  // Queues a batch of as many of the leading tasks as fit, and returns how many: 0 only if trust is lost. It
  // overwrites the slot's earlier outputs, so the stream must be ordered after whatever reads those.
  size_t start(size_t slot, std::span<const EncodeTask> tasks);
  // Waits for the slot's batch. Each live byte has then been read, once.
  std::vector<Output> finish(size_t slot);

  // Decodes any number of chunks from host memory into their tiles, and waits. It overwrites both slots.
  // Throws as Decoder::decode does; damage is reported only once the host codec agrees.
  void decode(std::span<const ConstBytes> chunks, std::span<const TileView> tiles);
  // Whether `decode` would do this chunk on the device.
  bool decodes(ConstBytes chunk) const;

 private:
  void check_once();
  bool launched(const std::function<void()>& launch);
  void distrust(std::string_view fault);
  void decode_batches(std::span<const ConstBytes> chunks, std::span<const TileView> tiles);
  void decode_on_host(ConstBytes chunk, const TileView& tile);

  device::Device& device_;
  device::Stream& stream_;
  Backend backend_;
  const DeviceCodecOptions options_;
  device::Memory owned_;
  Bytes scratch_;
  std::vector<Batch> batches_;
  std::vector<device::Memory> pinned_tables_;
  Decoder decoder_;
  Buffer values_;
};

// Whether these are the bytes that the device meant, once they have reached the host. `chunk` is the
// downloaded one, or the host's encoding of the downloaded values.
bool arrived_whole(ConstBytes chunk, Form form, uint64_t checksum);

}  // namespace tidemill::codec

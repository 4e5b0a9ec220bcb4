// Tiles laid out in a device's scratch, and the kernels run over them. It trusts the kernels; DeviceCodec
// decides what to do with the jobs that they did not finish.
#pragma once

#include <vector>

#include "codec/batch/backend.h"
#include "codec/blob.h"

namespace tidemill::codec {

class Batch {
 public:
  Batch(const Backend& backend, Bytes scratch) : backend_(backend), scratch_(scratch) {}

  // Both take as many of the leading tiles as fit. Afterwards, a job that `wants_zstd` needs the host's zstd.
  // Any other that is not `intact` failed a check.
  void encode(std::span<const TileView> tiles, CodecOptions options, bool verify, device::Stream& stream);
  void decode(std::span<const ConstBytes> chunks, std::span<const TileView> tiles, device::Stream& stream);

  // Decodes the chunks of the last encode once more, into the scratch.
  void check(device::Stream& stream) { run(Kernel::kCheck, stream); }

  std::span<const Job> jobs() const { return jobs_; }

 private:
  void lay_out(std::span<const TileView> tiles, bool with_nvcomp);
  void run(Kernel first, device::Stream& stream, bool then_check = false);
  std::vector<size_t> zstd(Direction direction, std::span<const ZstdTask> tasks, device::Stream& stream);
  void compress_frames(bool verify, device::Stream& stream);
  void inflate(std::span<Job* const> framed, device::Stream& stream);
  size_t frame_bound(Grid grid) const;

  const Backend& backend_;
  Bytes scratch_;
  // The scratch past the tiles' buffers. It starts with the jobs.
  Bytes free_;
  std::vector<Job> jobs_;
};

}  // namespace tidemill::codec

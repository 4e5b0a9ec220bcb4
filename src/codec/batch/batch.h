// Tiles laid out in a device's scratch, and the kernels run over them. It trusts the kernels; DeviceCodec
// decides what to do with the jobs that they did not finish. One thread at a time may use a Batch.
#pragma once

#include <array>
#include <vector>

#include "codec/batch/backend.h"
#include "codec/batch/task.h"

namespace tidemill::codec {

class LaunchFailure : public Error {
 public:
  using Error::Error;
};

// Throws if the tile is not aligned as the kernels need.
Job make_job(const TileView& tile);

class Batch {
 public:
  // To encode, half of the scratch is working space and each of two batches has a quarter for its outputs.
  // So a batch's outputs can download while the one with the other `slot` runs, on the same stream.
  static constexpr size_t kSlots = 2;
  static constexpr size_t kScratchPerByte = 4;

  Batch(const Backend& backend, Bytes scratch, device::Stream& stream, size_t slot = 0);

  // The host's copy of the jobs. Unless it is pinned, `encode` waits for the kernels.
  Bytes table() const { return table_.bytes(); }

  // Both take as many of the leading tiles as fit. They return before the work is done, and the jobs may be
  // read only after `wait`. A job that `wants_zstd` then needs the host's zstd. Any other that is not
  // `intact` failed a check.
  void encode(std::span<const EncodeTask> tasks, CodecOptions options, bool verify);
  void decode(std::span<const ConstBytes> chunks, std::span<const TileView> tiles);
  // Decodes the chunks of the last `encode` once more, over its outputs.
  void check() { run(std::array{Kernel::kCheck}); }
  void wait();

  size_t size() const { return jobs_.size(); }
  std::span<const Job> jobs() const { return jobs_; }
  // Where `encode` packs the outputs.
  Bytes outputs() const { return outputs_; }

 private:
  Job& add_job(const TileView& tile);
  void lay_out_encoding(std::span<const EncodeTask> tasks, bool with_nvcomp);
  void lay_out_decoding(std::span<const TileView> tiles, bool with_nvcomp);
  void run(std::span<const Kernel> kernels);
  std::vector<size_t> zstd(Direction direction, std::span<const ZstdTask> tasks);
  void compress_frames(bool verify);
  void inflate(std::span<Job* const> framed);
  size_t frame_bound(Grid grid) const;

  const Backend& backend_;
  const Bytes scratch_;
  const Bytes outputs_;
  device::Stream& stream_;
  // The scratch past the tiles' buffers. It starts with the device's copy of the table.
  Bytes free_;
  // The jobs, and after them the Gathers of those that have one.
  Buffer table_;
  std::span<Job> jobs_;
  size_t gathers_ = 0;
  std::shared_ptr<device::Event> done_;
};

}  // namespace tidemill::codec

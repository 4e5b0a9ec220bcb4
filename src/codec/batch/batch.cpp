#include "codec/batch/batch.h"

#include <algorithm>

#include "base/fail.h"
#include "codec/batch/transfer.h"
#include "codec/elements.h"
#include "codec/envelope.h"

namespace tidemill::codec {
namespace {

constexpr size_t kAlignment = 256;

bool is_zstd(ConstBytes chunk) {
  return chunk.size() > kChunkHeaderBytes && method_of(chunk) == Method::kZstd;
}

}  // namespace

size_t Batch::frame_bound(Grid grid) const {
  size_t bound = 0;
  int status = 0;
  backend_.on_device([&] { status = backend_.nvcomp->frame_bound(grid.bytes(), {}, &bound); });
  if (status != 0) fail("nvCOMP cannot size a zstd frame of {} bytes: status {}", grid.bytes(), status);
  return bound;
}

void Batch::lay_out(std::span<const TileView> tiles, bool with_nvcomp) {
  // nvCOMP needs several times its input to work in.
  const size_t budget = with_nvcomp ? scratch_.size() / 4 : scratch_.size();
  jobs_.clear();
  size_t used = 0;
  for (const TileView& tile : tiles) {
    const Grid grid = grid_of(tile.shape);
    if ((reinterpret_cast<uintptr_t>(tile.data) | tile.stride) % grid.width != 0) {
      fail("a {} tensor on a device must be aligned to {} bytes", dtype_name(tile.shape.dtype), grid.width);
    }
    const size_t room = round_up(grid.bytes() + kMaxChunkOverhead, kAlignment);
    const size_t spare = std::max<size_t>(spare_bytes(grid), with_nvcomp ? frame_bound(grid) : 0);
    const size_t after = used + 2 * room + round_up(spare, kAlignment);
    if (after + (jobs_.size() + 1) * sizeof(Job) > (jobs_.empty() ? scratch_.size() : budget)) break;
    Job& job = jobs_.emplace_back();
    job.tile = tile.data;
    job.stride = tile.stride;
    job.copy = &scratch_[used];
    job.chunk = job.copy + room;
    job.spare = job.chunk + room;
    job.grid = grid;
    job.dtype = tile.shape.dtype;
    job.layout = float_layout(tile.shape.dtype);
    used = after;
  }
  if (jobs_.empty()) fail("{} bytes of device scratch cannot hold one tile", scratch_.size());
  free_ = scratch_.subspan(used);
}

void Batch::run(Kernel first, device::Stream& stream, bool then_check) {
  const Bytes bytes = std::as_writable_bytes(std::span(jobs_));
  const std::span<Job> on_device(reinterpret_cast<Job*>(free_.data()), jobs_.size());
  stream.upload({free_.data(), bytes.data(), bytes.size()});
  backend_.launch(first, on_device, stream);
  if (then_check) backend_.launch(Kernel::kCheck, on_device, stream);
  fetch(free_.data(), bytes, stream);
}

std::vector<size_t> Batch::zstd(Direction direction, std::span<const ZstdTask> tasks,
                                device::Stream& stream) {
  std::vector<size_t> written;
  backend_.on_device([&] { written = run_nvcomp(*backend_.nvcomp, direction, tasks, free_, stream); });
  return written;
}

void Batch::encode(std::span<const TileView> tiles, CodecOptions options, bool verify,
                   device::Stream& stream) {
  // nvCOMP has no levels, so any but the default is left to the host.
  const bool with_nvcomp = backend_.nvcomp != nullptr && options.codec == Codec::kZstd &&
                           options.zstd_level == CodecOptions().zstd_level;
  lay_out(tiles, with_nvcomp);
  for (Job& job : jobs_) {
    job.codec = options.codec;
    job.has_nvcomp = with_nvcomp;
    job.intact = !verify;
  }
  run(Kernel::kEncode, stream, verify && !with_nvcomp);
  if (with_nvcomp) compress_frames(verify, stream);
}

void Batch::compress_frames(bool verify, device::Stream& stream) {
  std::vector<ZstdTask> tasks;
  tasks.reserve(jobs_.size());
  for (const Job& job : jobs_)
    tasks.push_back({{job.copy, job.grid.bytes()}, {job.spare, frame_bound(job.grid)}});
  const std::vector<size_t> written = zstd(Direction::kCompress, tasks, stream);
  std::vector<Job*> framed;
  for (size_t i = 0; i < jobs_.size(); ++i) {
    jobs_[i].wants_zstd = written[i] == 0;
    if (written[i] == 0 || written[i] >= jobs_[i].grid.bytes()) continue;
    jobs_[i].frame_bytes = written[i];
    framed.push_back(&jobs_[i]);
  }
  run(Kernel::kAdoptFrame, stream);
  if (!verify) return;
  inflate(framed, stream);
  check(stream);
}

// A frame that nvCOMP did not inflate is emptied, which the decoding kernel refuses.
void Batch::inflate(std::span<Job* const> framed, device::Stream& stream) {
  std::vector<ZstdTask> tasks;
  for (const Job* job : framed) {
    tasks.push_back({ConstBytes(job->chunk, job->chunk_bytes).subspan(kChunkHeaderBytes),
                     {job->spare, job->grid.bytes()}});
  }
  const std::vector<size_t> written = zstd(Direction::kDecompress, tasks, stream);
  for (size_t i = 0; i < framed.size(); ++i) {
    if (written[i] == framed[i]->grid.bytes()) continue;
    framed[i]->chunk_bytes = 0;
    framed[i]->wants_zstd = true;
  }
}

void Batch::decode(std::span<const ConstBytes> chunks, std::span<const TileView> tiles,
                   device::Stream& stream) {
  lay_out(tiles, false);
  const bool with_nvcomp =
      backend_.nvcomp != nullptr && std::any_of(chunks.begin(), chunks.begin() + jobs_.size(), is_zstd);
  if (with_nvcomp) lay_out(tiles, true);

  std::vector<Job*> framed;
  for (size_t i = 0; i < jobs_.size(); ++i) {
    Job& job = jobs_[i];
    const ConstBytes chunk = chunks[i];
    job.wants_zstd = is_zstd(chunk) && !with_nvcomp;
    if (job.wants_zstd || chunk.size() > job.grid.bytes() + kMaxChunkOverhead) continue;
    if (is_zstd(chunk)) {
      if (checksum(chunk.subspan(8)) != chunk_checksum(chunk)) continue;
      framed.push_back(&job);
    }
    job.chunk_bytes = chunk.size();
    stream.upload({job.chunk, chunk.data(), chunk.size()});
  }
  if (!framed.empty()) inflate(framed, stream);
  run(Kernel::kDecode, stream);
}

}  // namespace tidemill::codec

#include "codec/batch/batch.h"

#include <algorithm>

#include "base/fail.h"
#include "codec/elements.h"
#include "codec/envelope.h"

namespace tidemill::codec {
namespace {

constexpr size_t kAlignment = 256;
constexpr size_t kMostJobs = 2048;
constexpr size_t kTableBytesPerJob = sizeof(Job) + sizeof(Gather);
// Smaller tiles finish early, and fill the gaps between the others.
constexpr size_t kLargeTileBytes = kMaxTileBytes / 4;
// nvCOMP needs several times its input to work in.
constexpr size_t kNvcompShare = 4;

bool is_zstd(ConstBytes chunk) {
  return chunk.size() > kChunkHeaderBytes && method_of(chunk) == Method::kZstd;
}

size_t chunk_room(Grid grid) {
  return round_up(grid.bytes() + kMaxChunkOverhead, kAlignment);
}

size_t quarter_of(Bytes scratch) {
  return scratch.size() / Batch::kScratchPerByte / kAlignment * kAlignment;
}

}  // namespace

Batch::Batch(const Backend& backend, Bytes scratch, device::Stream& stream, size_t slot)
    : backend_(backend),
      scratch_(scratch),
      outputs_(scratch.subspan((2 + slot) * quarter_of(scratch), quarter_of(scratch))),
      stream_(stream),
      table_(kMostJobs * kTableBytesPerJob) {
  table_.keep_from_children();
}

size_t Batch::frame_bound(Grid grid) const {
  size_t bound = 0;
  int status = 0;
  backend_.on_device([&] { status = backend_.nvcomp->frame_bound(grid.bytes(), {}, &bound); });
  if (status != 0) fail("nvCOMP cannot size a zstd frame of {} bytes: status {}", grid.bytes(), status);
  return bound;
}

Job make_job(const TileView& tile) {
  const Grid grid = grid_of(tile.shape);
  if ((reinterpret_cast<uintptr_t>(tile.data) | tile.stride) % grid.width != 0) {
    fail("a {} tensor on a device must be aligned to {} bytes", dtype_name(tile.shape.dtype), grid.width);
  }
  Job job{};
  job.tile = tile.data;
  job.stride = tile.stride;
  job.grid = grid;
  job.dtype = tile.shape.dtype;
  job.layout = float_layout(tile.shape.dtype);
  return job;
}

Job& Batch::add_job(const TileView& tile) {
  const Job job = make_job(tile);
  jobs_ = {reinterpret_cast<Job*>(table_.data()), jobs_.size() + 1};
  return jobs_.back() = job;
}

void Batch::lay_out_encoding(std::span<const EncodeTask> tasks, bool with_nvcomp) {
  const Bytes work = scratch_.first(2 * outputs_.size());
  jobs_ = {};
  size_t used = 0;
  size_t spares = 0;
  size_t large = 0;
  for (const EncodeTask& task : tasks.first(std::min(tasks.size(), kMostJobs))) {
    const Grid grid = grid_of(task.tile.shape);
    const size_t room = task.only_checksum ? 0 : chunk_room(grid);
    const size_t spare = task.only_checksum && !task.gather
                             ? 0
                             : std::max<size_t>({chunk_room(grid), round_up(spare_bytes(grid), kAlignment),
                                                 with_nvcomp ? round_up(frame_bound(grid), kAlignment) : 0});
    const size_t budget = with_nvcomp && used > 0 ? work.size() / kNvcompShare : work.size();
    if (used + 2 * room + (size() + 1) * kTableBytesPerJob > budget || spares + spare > outputs_.size())
      break;
    // One tile more than the device holds would take as long as a second batch.
    if (room > kLargeTileBytes && ++large > backend_.resident_tiles) break;

    Job& job = add_job(task.tile);
    job.only_checksum = task.only_checksum;
    job.spare = outputs_.data() + std::exchange(spares, spares + spare);
    if (task.only_checksum) continue;
    job.copy = &work[std::exchange(used, used + 2 * room)];
    job.chunk = job.copy + room;
  }
  free_ = work.subspan(used);

  gathers_ = 0;
  for (size_t i = 0; i < size(); ++i) {
    if (!tasks[i].gather) continue;
    const size_t at = jobs_.size_bytes() + gathers_++ * sizeof(Gather);
    std::memcpy(table_.data() + at, &*tasks[i].gather, sizeof(Gather));
    jobs_[i].gather = reinterpret_cast<const Gather*>(free_.data() + at);
    jobs_[i].tile = jobs_[i].spare;
    jobs_[i].stride = jobs_[i].grid.row_bytes();
  }
}

void Batch::lay_out_decoding(std::span<const TileView> tiles, bool with_nvcomp) {
  jobs_ = {};
  gathers_ = 0;
  size_t used = 0;
  for (const TileView& tile : tiles.first(std::min(tiles.size(), kMostJobs))) {
    const size_t room = chunk_room(grid_of(tile.shape));
    const size_t after = used + (with_nvcomp ? 2 : 1) * room;
    const size_t budget = with_nvcomp && used > 0 ? scratch_.size() / kNvcompShare : scratch_.size();
    if (after + (size() + 1) * sizeof(Job) > budget) break;
    Job& job = add_job(tile);
    job.chunk = &scratch_[std::exchange(used, after)];
    if (with_nvcomp) job.spare = job.chunk + room;
  }
  free_ = scratch_.subspan(used);
}

void Batch::run(std::span<const Kernel> kernels) {
  if (jobs_.empty()) fail("{} bytes of device scratch cannot hold one tile", scratch_.size());
  stream_.upload({free_.data(), table_.data(), jobs_.size_bytes() + gathers_ * sizeof(Gather)});
  try {
    for (const Kernel kernel : kernels)
      backend_.launch(kernel, {reinterpret_cast<Job*>(free_.data()), size()}, stream_);
  } catch (const Error& error) {
    throw LaunchFailure(error.what());
  }
  stream_.download({table_.data(), free_.data(), jobs_.size_bytes()});
  done_ = stream_.record();
}

void Batch::wait() {
  if (done_) std::exchange(done_, nullptr)->synchronize();
}

std::vector<size_t> Batch::zstd(Direction direction, std::span<const ZstdTask> tasks) {
  std::vector<size_t> written;
  backend_.on_device([&] { written = run_nvcomp(*backend_.nvcomp, direction, tasks, free_, stream_); });
  return written;
}

void Batch::encode(std::span<const EncodeTask> tasks, CodecOptions options, bool verify) {
  // nvCOMP has no levels, so any but the default is left to the host.
  const bool with_nvcomp = backend_.nvcomp != nullptr && options.codec == Codec::kZstd &&
                           options.zstd_level == CodecOptions().zstd_level;
  lay_out_encoding(tasks, with_nvcomp);
  for (Job& job : jobs_) {
    job.codec = options.codec;
    job.has_nvcomp = with_nvcomp;
    job.intact = !verify;
  }
  std::vector<Kernel> kernels;
  if (gathers_ > 0) kernels.push_back(Kernel::kGather);
  kernels.push_back(Kernel::kEncode);
  if (with_nvcomp) {
    run(std::exchange(kernels, {}));
    compress_frames(verify);
  }
  if (verify) kernels.push_back(Kernel::kCheck);
  kernels.push_back(Kernel::kPack);
  run(kernels);
}

// nvCOMP takes its sizes from the host, so this waits between its steps.
void Batch::compress_frames(bool verify) {
  wait();
  std::vector<Job*> framed;
  std::vector<ZstdTask> tasks;
  for (Job& job : jobs_) {
    if (job.only_checksum) continue;
    framed.push_back(&job);
    tasks.push_back({{job.copy, job.grid.bytes()}, {job.spare, frame_bound(job.grid)}});
  }
  const std::vector<size_t> written = zstd(Direction::kCompress, tasks);
  for (size_t i = 0; i < framed.size(); ++i) {
    framed[i]->wants_zstd = written[i] == 0;
    framed[i]->frame_bytes = written[i] < framed[i]->grid.bytes() ? written[i] : 0;
  }
  std::erase_if(framed, [](const Job* job) { return job->frame_bytes == 0; });
  run(std::array{Kernel::kAdoptFrame});
  wait();
  if (verify) inflate(framed);
}

// A frame that nvCOMP did not inflate is emptied, which the decoding kernel refuses.
void Batch::inflate(std::span<Job* const> framed) {
  std::vector<ZstdTask> tasks;
  for (const Job* job : framed) {
    tasks.push_back({ConstBytes(job->chunk, job->chunk_bytes).subspan(kChunkHeaderBytes),
                     {job->spare, job->grid.bytes()}});
  }
  const std::vector<size_t> written = zstd(Direction::kDecompress, tasks);
  for (size_t i = 0; i < framed.size(); ++i) {
    if (written[i] == framed[i]->grid.bytes()) continue;
    framed[i]->chunk_bytes = 0;
    framed[i]->wants_zstd = true;
  }
}

void Batch::decode(std::span<const ConstBytes> chunks, std::span<const TileView> tiles) {
  lay_out_decoding(tiles, false);
  const bool with_nvcomp =
      backend_.nvcomp != nullptr && std::any_of(chunks.begin(), chunks.begin() + size(), is_zstd);
  if (with_nvcomp) lay_out_decoding(tiles, true);

  std::vector<Job*> framed;
  for (size_t i = 0; i < size(); ++i) {
    Job& job = jobs_[i];
    const ConstBytes chunk = chunks[i];
    job.wants_zstd = is_zstd(chunk) && !with_nvcomp;
    if (job.wants_zstd || chunk.size() > job.grid.bytes() + kMaxChunkOverhead) continue;
    if (is_zstd(chunk)) {
      if (checksum(chunk.subspan(8)) != chunk_checksum(chunk)) continue;
      framed.push_back(&job);
    }
    job.chunk_bytes = chunk.size();
    stream_.upload({job.chunk, chunk.data(), chunk.size()});
  }
  if (!framed.empty()) inflate(framed);
  run(std::array{Kernel::kDecode});
}

}  // namespace tidemill::codec

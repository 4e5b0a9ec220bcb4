#include "archive/batches.h"

#include "base/dtype.h"
#include "base/fail.h"
#include "base/mutex.h"
#include "base/parallel.h"
#include "snapshot/threads.h"

namespace tidemill::archive {
namespace {

constexpr size_t kBatchBytes = size_t{4} << 20;
// With fewer rows, column terms cost more than they save.
constexpr uint64_t kFewestBandRows = 16;

bool streams(const codec::Tiling& tiling, DType dtype) {
  return tiling.tile_rows <= 1 || tiling.tile_rows * tiling.cols * element_size(dtype) <= kMaxBandBytes;
}

}  // namespace

codec::Tiling choose_tiling(DType dtype, const Shape& shape) {
  codec::Tiling tiling = codec::Tiling::choose(dtype, shape);
  if (streams(tiling, dtype)) return tiling;
  const auto band_rows = static_cast<int64_t>(kMaxBandBytes / (tiling.cols * element_size(dtype)));
  if (band_rows < int64_t{kFewestBandRows}) {
    return codec::Tiling::choose(dtype, Shape{static_cast<int64_t>(tiling.rows * tiling.cols)});
  }
  const codec::Tiling band =
      codec::Tiling::choose(dtype, Shape{band_rows, static_cast<int64_t>(tiling.cols)});
  tiling.tile_rows = band.tile_rows;
  tiling.tile_cols = band.tile_cols;
  return tiling;
}

std::vector<Batch> plan_batches(std::span<const store::TensorEntry> entries) {
  std::vector<Batch> batches;
  uint64_t entry_offset = 0;
  for (size_t i = 0; i < entries.size(); ++i) {
    const store::TensorEntry& entry = entries[i];
    const codec::Tiling& tiling = entry.tiling;
    if (entry.dropped) fail<CorruptionError>("cannot unpack {}: the archive lacks its values", entry.name);
    if (!streams(tiling, entry.dtype)) {
      fail<CorruptionError>("cannot unpack {}: a row of its tiles passes the limit of 16 MiB", entry.name);
    }
    const size_t size = element_size(entry.dtype);
    const size_t stride = tiling.cols * size;
    for (uint64_t index = 0; index < tiling.count(); ++index) {
      const codec::Tile tile = tiling.tile(index);
      const codec::ChunkShape shape = entry.shape_of(tile);
      const uint64_t offset = entry_offset + tile.row * stride + tile.col * size;
      if (tile.col == 0 || tile.rows == 1) {
        const size_t bytes = tile.rows == 1 ? shape.bytes() : tile.rows * stride;
        if (batches.empty() || batches.back().bytes + bytes > kBatchBytes) batches.push_back({offset, 0, {}});
        batches.back().bytes += bytes;
      }
      batches.back().tiles.push_back({i, index, shape, offset - batches.back().offset, stride});
    }
    entry_offset += tiling.rows * stride;
  }
  return batches;
}

void run_in_order(std::span<const Batch> batches, size_t threads, const Step& work, const Step& finish) {
  struct {
    Mutex mutex;
    Condition changed;
    size_t turn GUARDED_BY(mutex) = 0;
    bool failed GUARDED_BY(mutex) = false;
  } line;
  parallel_for(batches.size(), threads, [&](size_t item, size_t worker) {
    try {
      work(batches[item], worker);
      const MutexLock lock(line.mutex);
      while (line.turn != item && !line.failed) line.changed.wait(line.mutex);
      if (line.failed) return;
      finish(batches[item], worker);
      ++line.turn;
    } catch (...) {
      const MutexLock lock(line.mutex);
      line.failed = true;
      line.changed.notify_all();
      throw;
    }
    line.changed.notify_all();
  });
}

size_t archive_threads(size_t requested) {
  return requested > 0 ? requested : snapshot::threads_or_default(0) + 1;
}

}  // namespace tidemill::archive

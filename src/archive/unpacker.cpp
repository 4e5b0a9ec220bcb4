#include "archive/unpacker.h"

#include "base/fail.h"
#include "snapshot/read_chunks.h"

namespace tidemill::archive {

Unpacker::Unpacker(const store::RankFile& archive, size_t threads)
    : archive_(archive), workers_(archive_threads(threads)) {}

void Unpacker::extract(size_t first, size_t count, store::WriteFile& out, const Progress& progress) {
  const std::span all(archive_.index.tensors);
  if (first > all.size() || count > all.size() - first) {
    fail<CorruptionError>("cannot unpack {}: it lists more tensors than it holds", archive_.path);
  }
  const std::span entries = all.subspan(first, count);
  run_in_order(
      plan_batches(entries), workers_.size(),
      [&](const Batch& batch, size_t worker) { decode(entries, batch, workers_[worker]); },
      [&](const Batch& batch, size_t worker) {
        const ConstBytes bytes = workers_[worker].out.bytes().first(batch.bytes);
        out.append({&bytes, 1});
        if (progress) progress(batch.bytes);
      });
  out.finish();
}

void Unpacker::decode(std::span<const store::TensorEntry> entries, const Batch& batch, Worker& worker) const {
  const uint64_t begin = entries[batch.tiles[0].entry].chunks[batch.tiles[0].index].offset;
  uint64_t end = begin;
  for (const PlacedTile& tile : batch.tiles) {
    const store::ChunkEntry& chunk = entries[tile.entry].chunks[tile.index];
    if (chunk.offset != end || chunk.size > tile.shape.bytes() + codec::kMaxChunkOverhead) {
      fail<CorruptionError>("cannot unpack {}: chunk {} of {} is out of place", archive_.path, tile.index,
                            entries[tile.entry].name);
    }
    end += chunk.size;
  }
  const ConstBytes stored = archive_.file->read(begin, end - begin, worker.in);
  if (worker.out.size() < batch.bytes) worker.out = Buffer(batch.bytes);
  for (const PlacedTile& tile : batch.tiles) {
    snapshot::ChunkRead chunk{&archive_, &entries[tile.entry], tile.index, 0, {}};
    chunk.bytes = stored.subspan(chunk.stored().offset - begin, chunk.stored().size);
    chunk.decode(worker.decoder, worker.out.data() + tile.start, tile.stride);
  }
}

}  // namespace tidemill::archive

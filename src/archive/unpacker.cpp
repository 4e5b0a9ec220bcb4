#include "archive/unpacker.h"

#include <cstring>

#include "base/fail.h"
#include "codec/envelope.h"
#include "snapshot/read_chunks.h"

namespace tidemill::archive {

Unpacker::Unpacker(const store::RankFile& archive, size_t threads, Bases bases)
    : archive_(archive), bases_(std::move(bases)), workers_(archive_threads(threads)) {}

void Unpacker::extract(size_t first, size_t count, store::WriteFile& out, const Progress& progress) {
  const std::span all(archive_.index.tensors);
  if (first > all.size() || count > all.size() - first) {
    fail<CorruptionError>("cannot unpack {}: it lists more tensors than it holds", archive_.path);
  }
  const std::span entries = all.subspan(first, count);
  run_in_order(
      plan_batches(entries), workers_.size(),
      [&](const Batch& batch, size_t worker) {
        const std::vector<ConstBytes> stored = read(first, batch, workers_[worker]);
        for (size_t i = 0; i < stored.size(); ++i) {
          if (!decode(first, batch, batch.tiles[i], stored[i], workers_[worker])) {
            fail("cannot unpack {}: {} needs its base", archive_.path, entries[batch.tiles[i].entry].name);
          }
        }
      },
      [&](const Batch& batch, size_t worker) {
        const ConstBytes bytes = workers_[worker].out.bytes().first(batch.bytes);
        out.append({&bytes, 1});
        if (progress) progress(batch.bytes);
      });
  out.finish();
}

std::vector<std::string> Unpacker::verify(const Progress& progress) {
  std::vector<std::map<size_t, std::string>> found(workers_.size());
  std::map<size_t, std::string> by_tensor;
  run_in_order(
      plan_batches(archive_.index.tensors), workers_.size(),
      [&](const Batch& batch, size_t worker) {
        const std::vector<ConstBytes> stored = read(0, batch, workers_[worker]);
        for (size_t i = 0; i < stored.size(); ++i) {
          try {
            decode(0, batch, batch.tiles[i], stored[i], workers_[worker]);
          } catch (const CorruptionError& error) {
            found[worker].emplace(batch.tiles[i].entry, error.what());
          }
        }
      },
      [&](const Batch& batch, size_t worker) {
        by_tensor.merge(std::exchange(found[worker], {}));
        if (progress) progress(batch.bytes);
      });
  std::vector<std::string> messages;
  messages.reserve(by_tensor.size());
  for (auto& [tensor, message] : by_tensor) messages.push_back(std::move(message));
  return messages;
}

std::vector<ConstBytes> Unpacker::read(size_t first, const Batch& batch, Worker& worker) const {
  uint64_t begin = 0;
  uint64_t size = 0;
  for (const PlacedTile& tile : batch.tiles) {
    const store::TensorEntry& entry = archive_.index.tensors[first + tile.entry];
    const store::ChunkEntry& chunk = entry.chunks[tile.index];
    if (chunk.form == store::ChunkForm::kSame) continue;
    if (size == 0) begin = chunk.offset;
    if (chunk.offset != begin + size || chunk.size > tile.shape.bytes() + codec::kMaxChunkOverhead) {
      fail<CorruptionError>("cannot unpack {}: chunk {} of {} is out of place", archive_.path, tile.index,
                            entry.name);
    }
    size += chunk.size;
  }
  ConstBytes rest = size == 0 ? ConstBytes{} : archive_.file->read(begin, size, worker.in);
  std::vector<ConstBytes> stored;
  for (const PlacedTile& tile : batch.tiles) {
    stored.push_back(rest.first(archive_.index.tensors[first + tile.entry].chunks[tile.index].size));
    rest = rest.subspan(stored.back().size());
  }
  return stored;
}

bool Unpacker::decode(size_t first, const Batch& batch, const PlacedTile& tile, ConstBytes stored,
                      Worker& worker) const {
  const store::TensorEntry& entry = archive_.index.tensors[first + tile.entry];
  const snapshot::ChunkRead chunk{&archive_, &entry, tile.index, 0, stored};
  const auto require = [&](bool intact) {
    if (intact) return;
    fail<CorruptionError>("cannot read {}: chunk {} of {} is damaged", archive_.path, tile.index, entry.name);
  };
  if (worker.out.size() < batch.bytes) worker.out = Buffer(batch.bytes);
  std::byte* out = worker.out.data() + tile.start;
  if (chunk.stored().form == store::ChunkForm::kOwn) {
    chunk.decode(worker.decoder, out, tile.stride);
    return true;
  }

  const auto base = bases_.find(first + tile.entry);
  if (base == bases_.end()) {
    if (chunk.is_difference()) {
      chunk.check_identity();
      require(codec::checksum(stored.subspan(sizeof(uint64_t))) == chunk.stored().checksum);
    }
    return false;
  }
  const std::byte* values = worker.base.read(base->second, entry, batch, tile).data;
  for (size_t row = 0; row < tile.shape.rows; ++row)
    std::memcpy(out + row * tile.stride, values + row * tile.stride, tile.shape.row_bytes());
  if (chunk.is_difference()) {
    chunk.decode(worker.differences, out, tile.stride);
  } else {
    require(codec::content_checksum(tile.shape, out, tile.stride) == chunk.stored().checksum);
  }
  return true;
}

}  // namespace tidemill::archive

#include "archive/packer.h"

#include <cstring>

#include "base/dtype.h"
#include "base/fail.h"
#include "store/container.h"

namespace tidemill::archive {
namespace {

// What the metadata spends on a tensor that needs its base, apart from the name.
constexpr size_t kBaseRecordBytes = 64;

store::ChunkEntry entry_for(ConstBytes chunk, store::ChunkForm form) {
  return {0, uint32_t(chunk.size()), codec::chunk_checksum(chunk), form};
}

bool are_same(codec::ChunkShape shape, codec::TileBytes a, codec::TileBytes b) {
  for (size_t row = 0; row < shape.rows; ++row) {
    if (std::memcmp(a.data + row * a.stride, b.data + row * b.stride, shape.row_bytes()) != 0) return false;
  }
  return true;
}

}  // namespace

store::ChunkEntry Packer::Worker::improve(Bytes own, size_t margin, codec::ChunkShape shape,
                                          codec::TileBytes values, codec::TileBytes from) {
  if (own.size() <= margin) return entry_for(own, store::ChunkForm::kOwn);
  if (are_same(shape, values, from)) return {0, 0, codec::content_checksum(own), store::ChunkForm::kSame};
  if (difference.size() == 0) difference = Buffer(codec::kMaxTileBytes + codec::kMaxChunkOverhead);
  const auto size = differences.encode(shape, values, from, own.size() - margin, difference.bytes());
  if (!size) return entry_for(own, store::ChunkForm::kOwn);
  std::memcpy(own.data(), difference.data(), *size);
  return entry_for(own.first(*size), store::ChunkForm::kDifference);
}

Packer::Packer(std::unique_ptr<store::WriteFile> out, CodecOptions options, size_t threads)
    : out_(std::move(out)) {
  codec::check_options(options);
  for (size_t left = archive_threads(threads); left > 0; --left) workers_.emplace_back(options);
  const std::string header = store::make_header(store::FileKind::kTensors);
  append(std::as_bytes(std::span(header)));
}

std::vector<size_t> Packer::add(const store::ReadFile& file, std::vector<Span> spans,
                                const Progress& progress, const Bases& bases) {
  const size_t first = index_.tensors.size();
  uint64_t bytes = 0;
  for (const Span& span : spans) bytes += byte_size(span.dtype, span.shape);
  if (bytes != file.size()) {
    fail("cannot pack {}: expected {} bytes, found {}; is the file being written?",
         spans.empty() ? "an empty file" : spans[0].name, bytes, file.size());
  }
  for (Span& span : spans) {
    const codec::Tiling tiling = choose_tiling(span.dtype, span.shape);
    index_.tensors.push_back({std::move(span.name), span.dtype, span.shape, store::Box::whole(span.shape),
                              false, tiling, std::vector<store::ChunkEntry>(tiling.count())});
  }
  const std::span entries = std::span(index_.tensors).subspan(first);

  const auto encode = [&](const Batch& batch, size_t number) {
    Worker& worker = workers_[number];
    const std::byte* values = file.read(batch.offset, batch.bytes, worker.in).data();
    const size_t room = batch.bytes + batch.tiles.size() * codec::kMaxChunkOverhead;
    if (worker.out.size() < room) worker.out = Buffer(room);
    Bytes rest = worker.out.bytes();
    for (const PlacedTile& tile : batch.tiles) {
      store::TensorEntry& entry = entries[tile.entry];
      store::ChunkEntry& chunk = entry.chunks[tile.index];
      const Bytes own = rest.first(worker.encoder.encode(tile.shape, values + tile.start, tile.stride, rest));
      const auto base = bases.find(tile.entry);
      chunk = base == bases.end() ? entry_for(own, store::ChunkForm::kOwn)
                                  : worker.improve(own, kBaseRecordBytes + entry.name.size(), tile.shape,
                                                   {values + tile.start, tile.stride},
                                                   worker.base.read(base->second, entry, batch, tile));
      rest = rest.subspan(chunk.size);
    }
  };
  const auto write = [&](const Batch& batch, size_t number) {
    size_t used = 0;
    for (const PlacedTile& tile : batch.tiles) {
      store::ChunkEntry& chunk = entries[tile.entry].chunks[tile.index];
      chunk.offset = size_ + used;
      used += chunk.size;
    }
    append(workers_[number].out.bytes().first(used));
    if (progress) progress(batch.bytes);
  };
  run_in_order(plan_batches(entries), workers_.size(), encode, write);
  return positions_needing_a_base(entries);
}

uint64_t Packer::finish(std::string metadata) {
  index_.metadata = std::move(metadata);
  const store::Trailer trailer = store::make_trailer(store::encode_index(index_), size_);
  append(std::as_bytes(std::span(trailer.bytes)));
  out_->finish();
  return size_;
}

void Packer::append(ConstBytes bytes) {
  out_->append({&bytes, 1});
  size_ += bytes.size();
}

}  // namespace tidemill::archive

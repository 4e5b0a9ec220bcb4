#include "archive/packer.h"

#include "base/dtype.h"
#include "base/fail.h"
#include "store/container.h"

namespace tidemill::archive {

Packer::Packer(std::unique_ptr<store::WriteFile> out, CodecOptions options, size_t threads)
    : out_(std::move(out)) {
  codec::check_options(options);
  for (size_t left = archive_threads(threads); left > 0; --left) workers_.emplace_back(options);
  const std::string header = store::make_header(store::FileKind::kTensors);
  append(std::as_bytes(std::span(header)));
}

void Packer::add(const store::ReadFile& file, std::vector<Span> spans, const Progress& progress) {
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
      const size_t size = worker.encoder.encode(tile.shape, values + tile.start, tile.stride, rest);
      entries[tile.entry].chunks[tile.index] = {0, uint32_t(size), codec::chunk_checksum(rest.first(size))};
      rest = rest.subspan(size);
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

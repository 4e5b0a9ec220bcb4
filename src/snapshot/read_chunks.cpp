#include "snapshot/read_chunks.h"

#include <algorithm>

#include "base/fail.h"
#include "base/parallel.h"
#include "codec/envelope.h"
#include "snapshot/threads.h"

namespace tidemill::snapshot {
namespace {

template <typename Decode>
void decode_naming_errors(const ChunkRead& chunk, const Decode& decode) {
  chunk.check_identity();
  try {
    decode();
  } catch (const CorruptionError& error) {
    fail<CorruptionError>("cannot read {}: chunk {} of {} is damaged ({})", chunk.file->path,
                          chunk.tile_index, chunk.entry->name, error.what());
  } catch (const Error& error) {
    fail<store::Unreadable>("cannot read {} in {}: {}", chunk.entry->name, chunk.file->path, error.what());
  }
}

}  // namespace

ChunkRead ChunkRead::in(std::span<const store::Layer> layers, uint64_t tile_index, size_t tag) {
  std::optional<uint64_t> expected;
  for (; layers[0].entry->chunks[tile_index].form == store::ChunkForm::kSame; layers = layers.subspan(1)) {
    if (!expected) expected = layers[0].entry->chunks[tile_index].checksum;
  }
  return {layers[0].file, layers[0].entry, tile_index, tag, {}, layers.subspan(1), expected};
}

void ChunkRead::check_identity() const {
  if (codec::chunk_checksum(bytes) != stored().checksum ||
      (expected && codec::content_checksum(bytes) != *expected)) {
    fail<CorruptionError>("cannot read {}: chunk {} of {} is damaged", file->path, tile_index, entry->name);
  }
}

void ChunkRead::check_stored_bytes() const {
  decode_naming_errors(*this, [&] {
    if (codec::checksum(bytes.subspan(sizeof stored().checksum)) != stored().checksum) {
      codec::require(codec::Verdict::kStoredMismatch, bytes);
    }
  });
}

void ChunkRead::decode(codec::Decoder& decoder, std::byte* data, size_t stride) const {
  decode_naming_errors(*this, [&] { decoder.decode(bytes, entry->shape_of(tile()), data, stride); });
}

void ChunkRead::decode(codec::DifferenceDecoder& decoder, std::byte* data, size_t stride) const {
  decode_naming_errors(*this, [&] {
    decoder.decode(bytes, entry->shape_of(tile()), {data, stride}, data, stride);
  });
}

void TileReader::decode(const ChunkRead& chunk, std::byte* data, size_t stride) {
  if (chunk.is_difference()) read(ChunkRead::in(chunk.below, chunk.tile_index), data, stride);
  decode_one(chunk, data, stride);
}

void TileReader::read(ChunkRead chunk, std::byte* data, size_t stride) {
  if (chunk.is_difference()) read(ChunkRead::in(chunk.below, chunk.tile_index), data, stride);
  // As large as any chunk, so that it is allocated once.
  if (scratch_.size() == 0) scratch_ = Buffer(codec::kMaxTileBytes + 3 * store::kDirectAlignment);
  chunk.bytes = chunk.file->file->read(chunk.stored().offset, chunk.stored().size, scratch_);
  decode_one(chunk, data, stride);
}

void TileReader::decode_one(const ChunkRead& chunk, std::byte* data, size_t stride) {
  chunk.is_difference() ? chunk.decode(differences_, data, stride) : chunk.decode(decoder_, data, stride);
}

void read_chunks(std::vector<ChunkRead> chunks, size_t threads,
                 const std::function<void(std::span<const ChunkRead>, size_t)>& visit) {
  std::sort(chunks.begin(), chunks.end(), [](const ChunkRead& a, const ChunkRead& b) {
    return a.file != b.file ? a.file->path < b.file->path : a.stored().offset < b.stored().offset;
  });
  struct Run {
    std::span<ChunkRead> chunks;
    uint64_t begin;
    uint64_t end;
  };
  std::vector<Run> runs;
  for (ChunkRead& chunk : chunks) {
    const uint64_t begin = chunk.stored().offset;
    const uint64_t end = begin + chunk.stored().size;
    Run* last = runs.empty() ? nullptr : &runs.back();
    if (last != nullptr && last->chunks[0].file == chunk.file && begin <= last->end &&
        end - last->begin <= kLargestRead) {
      *last = {{last->chunks.data(), last->chunks.size() + 1}, last->begin, std::max(last->end, end)};
    } else {
      runs.push_back({{&chunk, 1}, begin, end});
    }
  }

  std::vector<Buffer> scratch(threads);
  parallel_for(runs.size(), threads, [&](size_t item, size_t worker) {
    const Run& run = runs[item];
    if (scratch[worker].size() == 0 && runs.size() > 1) {
      scratch[worker] = Buffer(kLargestRead + 2 * store::kDirectAlignment);
    }
    const ConstBytes bytes = run.chunks[0].file->file->read(run.begin, run.end - run.begin, scratch[worker]);
    for (ChunkRead& chunk : run.chunks) {
      chunk.bytes = bytes.subspan(chunk.stored().offset - run.begin, chunk.stored().size);
    }
    visit(run.chunks, worker);
  });
}

size_t reading_threads(size_t requested) {
  return requested > 0 ? requested : std::min<size_t>(threads_or_default(0) + 3, 8);
}

}  // namespace tidemill::snapshot

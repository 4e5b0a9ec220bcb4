#include "snapshot/read_chunks.h"

#include <algorithm>

#include "base/fail.h"
#include "base/parallel.h"
#include "snapshot/threads.h"

namespace tidemill::snapshot {

void ChunkRead::check_identity() const {
  if (codec::chunk_checksum(bytes) != stored().checksum) {
    fail<CorruptionError>("cannot read {}: chunk {} of {} is damaged", file->path, tile_index, entry->name);
  }
}

void ChunkRead::decode(codec::Decoder& decoder, std::byte* data, size_t stride) const {
  check_identity();
  try {
    decoder.decode(bytes, entry->shape_of(tile()), data, stride);
  } catch (const CorruptionError& error) {
    fail<CorruptionError>("cannot read {}: chunk {} of {} is damaged ({})", file->path, tile_index,
                          entry->name, error.what());
  } catch (const Error& error) {
    fail<store::Unreadable>("cannot read {} in {}: {}", entry->name, file->path, error.what());
  }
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

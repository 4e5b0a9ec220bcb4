// Whole tensors in host memory, on several threads.
#include <optional>

#include "base/dtype.h"
#include "base/fail.h"
#include "base/machine.h"
#include "base/mutex.h"
#include "base/parallel.h"
#include "codec/blob.h"
#include "codec/difference_choice.h"
#include "codec/kernels.h"

namespace tidemill {
namespace {

using namespace codec;

size_t count_workers(size_t threads, uint64_t chunks) {
  if (chunks <= 1) return 1;
  // Counting reads several files, which takes as long as coding a small tensor.
  static const size_t cores = available_cores();
  return std::min(threads == 0 ? cores : threads, chunks);
}

void require_host(const TensorView& tensor) {
  if (tensor.device != kHost) fail("expected a tensor in host memory, not on CUDA device {}", tensor.device);
}

bool overlap(ConstBytes a, ConstBytes b) {
  const auto address = [](ConstBytes bytes) { return reinterpret_cast<uintptr_t>(bytes.data()); };
  return std::max(address(a), address(b)) < std::min(address(a) + a.size(), address(b) + b.size());
}

Bytes memory_of(const TensorView& tensor) {
  return {static_cast<std::byte*>(tensor.data), byte_size(tensor.dtype, tensor.shape)};
}

// The base's part of a tile, if there is a base.
std::optional<TileBytes> base_tile(const TensorView* base, const Tiling& tiling, uint64_t index) {
  if (base == nullptr) return std::nullopt;
  const TileView tile = view_tile(*base, tiling, index);
  return TileBytes{tile.data, tile.stride};
}

// A chunk's place is known once every earlier chunk's size is.
class Placer {
 public:
  Placer(size_t start, size_t chunks) : sizes_(chunks), offsets_{start} { offsets_.reserve(chunks + 1); }

  void announce(size_t index, size_t size) {
    const MutexLock lock(mutex_);
    sizes_[index] = size;
    for (size_t next = offsets_.size() - 1; next < sizes_.size() && sizes_[next]; ++next) {
      offsets_.push_back(offsets_.back() + *sizes_[next]);
    }
    progress_.notify_all();
  }

  bool knows(size_t index) {
    const MutexLock lock(mutex_);
    return index < offsets_.size();
  }

  size_t wait_for(size_t index) {
    const MutexLock lock(mutex_);
    while (index >= offsets_.size()) progress_.wait(mutex_);
    return offsets_[index];
  }

 private:
  Mutex mutex_;
  Condition progress_;
  std::vector<std::optional<size_t>> sizes_ GUARDED_BY(mutex_);
  std::vector<size_t> offsets_ GUARDED_BY(mutex_);
};

size_t encode_in_place(const TensorView& tensor, const TensorView* base, const BlobWriter& blob, Bytes out,
                       CodecOptions options) {
  ChoosingEncoder encoder(options);
  size_t end = blob.header_bytes();
  size_t last_size = kMaxTileBytes;
  for (uint64_t index = 0; index < blob.tiling().count(); ++index) {
    const TileView tile = view_tile(tensor, blob.tiling(), index);
    const Bytes room = out.subspan(end);
    populate_if_fresh(room.first(std::min(last_size, tile.shape.bytes())));
    last_size =
        encoder.encode(tile.shape, {tile.data, tile.stride}, base_tile(base, blob.tiling(), index), room);
    blob.add(index, room.first(last_size));
    end += last_size;
  }
  return end;
}

size_t encode_in_parallel(const TensorView& tensor, const TensorView* base, const BlobWriter& blob, Bytes out,
                          CodecOptions options, size_t threads) {
  // A worker whose chunk has no place yet holds it and encodes another, rather than sleep.
  struct Worker {
    std::optional<ChoosingEncoder> encoder;
    Scratch<std::byte> room;
    Scratch<std::byte> holding_room;
    ConstBytes held;
    size_t held_index = 0;
  };
  std::vector<Worker> workers(threads);
  const size_t chunks = blob.tiling().count();
  Placer placer(blob.header_bytes(), chunks);
  const auto deliver = [&](Worker& worker) {
    const ConstBytes chunk = std::exchange(worker.held, {});
    if (chunk.empty()) return;
    const Bytes home = out.subspan(placer.wait_for(worker.held_index), chunk.size());
    populate_if_fresh(home);
    std::memcpy(home.data(), chunk.data(), chunk.size());
    blob.add(worker.held_index, chunk);
  };
  parallel_for(chunks, threads, [&](size_t index, size_t id) {
    Worker& worker = workers[id];
    const TileView tile = view_tile(tensor, blob.tiling(), index);
    if (!worker.held.empty()) std::swap(worker.room, worker.holding_room);
    Bytes chunk;
    try {
      if (!worker.encoder) worker.encoder.emplace(options);
      const size_t room = tile.shape.bytes() + kMaxChunkOverhead;
      chunk = {worker.room.reserve(room), room};
      chunk = chunk.first(worker.encoder->encode(tile.shape, {tile.data, tile.stride},
                                                 base_tile(base, blob.tiling(), index), chunk));
    } catch (...) {
      placer.announce(index, 0);  // Later chunks may be waiting for this one.
      throw;
    }
    placer.announce(index, chunk.size());
    deliver(worker);
    worker.held = chunk;
    worker.held_index = index;
    if (placer.knows(index)) deliver(worker);
  });
  for (Worker& worker : workers) deliver(worker);
  return placer.wait_for(chunks);
}

size_t write_blob(const TensorView& tensor, const TensorView* base, Bytes out, CodecOptions options,
                  size_t threads) {
  require_host(tensor);
  check_options(options);
  const BlobWriter blob(tensor, out);
  const uint64_t chunks = blob.tiling().count();
  prefer_huge_pages(out);

  const size_t workers = count_workers(threads, chunks);
  const size_t size = workers == 1 ? encode_in_place(tensor, base, blob, out, options)
                                   : encode_in_parallel(tensor, base, blob, out, options, workers);
  blob.finish();
  return size;
}

// One thread's decoders, each made when it is first needed.
class TileDecoder {
 public:
  void decode(const BlobReader& blob, uint64_t index, std::optional<TileBytes> base, const TileView& tile) {
    const ConstBytes chunk = blob.chunks[index];
    if (!base || !is_difference(chunk)) {
      if (!plain_) plain_.emplace();
      plain_->decode(chunk, tile.shape, tile.data, tile.stride);
      return;
    }
    if (!difference_) difference_.emplace();
    if (!difference_->try_decode(chunk, tile.shape, *base, tile.data, tile.stride)) {
      fail(
          "cannot decompress {}: this is the wrong base, which differs in chunk {} of {}; pass exactly the "
          "values that it was compressed with",
          describe(blob.tensor.dtype, blob.tensor.shape), index + 1, blob.chunks.size());
    }
  }

 private:
  std::optional<Decoder> plain_;
  std::optional<DifferenceDecoder> difference_;
};

void read_blob(ConstBytes blob, const TensorView* base, const TensorView& tensor, size_t threads) {
  require_host(tensor);
  const BlobReader reader(blob);
  reader.check_target(tensor, base);
  const Bytes out = memory_of(tensor);
  if (overlap(blob, out)) fail("cannot decompress into memory that holds the blob; use other memory");
  prefer_huge_pages(out);

  // Each thread takes runs of neighbouring tiles, so that two seldom fault on the same huge page.
  const size_t chunks = reader.chunks.size();
  std::vector<TileDecoder> decoders(count_workers(threads, chunks));
  const size_t run = std::clamp<size_t>(chunks / (4 * decoders.size()), 1, 16);
  parallel_for(ceil_div(chunks, run), decoders.size(), [&](size_t item, size_t id) {
    for (size_t index = item * run; index < std::min(chunks, (item + 1) * run); ++index) {
      const TileView tile = view_tile(tensor, reader.tiling, index);
      if (reader.tiling.tile(index).col == 0) {
        populate_if_fresh(
            {tile.data, tile.shape.rows == 1 ? tile.shape.row_bytes() : tile.shape.rows * tile.stride});
      }
      decoders[id].decode(reader, index, base_tile(base, reader.tiling, index), tile);
    }
  });
}

}  // namespace

size_t compress(const TensorView& tensor, std::span<std::byte> out, CodecOptions options, size_t threads) {
  return write_blob(tensor, nullptr, out, options, threads);
}

size_t compress_with_base(const TensorView& tensor, const TensorView& base, std::span<std::byte> out,
                          CodecOptions options, size_t threads) {
  require_host(base);
  check_base(tensor, base);
  return write_blob(tensor, &base, out, options, threads);
}

void decompress(std::span<const std::byte> blob, const TensorView& tensor, size_t threads) {
  read_blob(blob, nullptr, tensor, threads);
}

void decompress_with_base(std::span<const std::byte> blob, const TensorView& base, const TensorView& tensor,
                          size_t threads) {
  require_host(base);
  check_base(tensor, base);
  if (base.data != tensor.data && overlap(memory_of(base), memory_of(tensor)))
    fail(
        "cannot decompress into memory that overlaps a part of the base; use other memory, or the base "
        "itself");
  read_blob(blob, &base, tensor, threads);
}

}  // namespace tidemill

// Whole tensors in host memory, on several threads.
#include <sys/mman.h>
#include <unistd.h>

#include <condition_variable>
#include <mutex>
#include <optional>

#include "base/dtype.h"
#include "base/fail.h"
#include "base/machine.h"
#include "base/parallel.h"
#include "codec/blob.h"
#include "codec/kernels.h"

namespace tidemill {
namespace {

using namespace codec;

size_t page_size() {
  return static_cast<size_t>(sysconf(_SC_PAGESIZE));
}

void advise(Bytes memory, int advice) {
  const size_t page = page_size();
  const auto address = reinterpret_cast<uintptr_t>(memory.data());
  const uintptr_t first = round_up(address, page);
  const uintptr_t last = (address + memory.size()) / page * page;
  if (first < last) madvise(reinterpret_cast<void*>(first), last - first, advice);
}

// Output is usually fresh from the allocator, and a fault for each small page costs more than the coding.
// Both calls are only advice, which an older kernel refuses harmlessly.
void prefer_huge_pages(Bytes memory) {
  if (memory.size() >= size_t{4} << 20) advise(memory, MADV_HUGEPAGE);
}

void map_pages(Bytes memory) {
  constexpr int kPopulateWrite = 23;  // MADV_POPULATE_WRITE, which older C libraries do not name.
  if (memory.size() < size_t{32} << 10) return;
  // Recycled memory is mapped already, and walking its pages again would waste a fifth of the time.
  unsigned char mapped = 0;
  const uintptr_t last_page =
      reinterpret_cast<uintptr_t>(&memory.back()) / page_size() * page_size() - page_size();
  if (mincore(reinterpret_cast<void*>(last_page), 1, &mapped) == 0 && mapped % 2 == 0)
    advise(memory, kPopulateWrite);
}

size_t count_workers(size_t threads, uint64_t chunks) {
  if (chunks <= 1) return 1;
  return std::min(threads == 0 ? available_cores() : threads, chunks);
}

void require_host(const TensorView& tensor) {
  if (tensor.device != kHost) fail("expected a tensor in host memory, not on CUDA device {}", tensor.device);
}

// Gives chunks their places in order of index, whichever thread finishes first.
class Placer {
 public:
  explicit Placer(size_t offset) : offset_(offset) {}

  // Waits for every earlier chunk to have its place.
  size_t place(size_t index, size_t size) {
    std::unique_lock lock(mutex_);
    turn_.wait(lock, [&] { return next_ == index; });
    ++next_;
    turn_.notify_all();
    return std::exchange(offset_, offset_ + size);
  }

  size_t end() const { return offset_; }

 private:
  std::mutex mutex_;
  std::condition_variable turn_;
  size_t next_ = 0;
  size_t offset_;
};

size_t encode_in_place(const TensorView& tensor, const BlobWriter& blob, Bytes out, CodecOptions options) {
  Encoder encoder(options);
  size_t end = blob.header_bytes();
  size_t last_size = kMaxTileBytes;
  for (uint64_t index = 0; index < blob.tiling().count(); ++index) {
    const TileView tile = view_tile(tensor, blob.tiling(), index);
    const Bytes room = out.subspan(end);
    map_pages(room.first(std::min(last_size, tile.shape.bytes())));
    last_size = encoder.encode(tile.shape, tile.data, tile.stride, room);
    blob.add(index, room.first(last_size));
    end += last_size;
  }
  return end;
}

size_t encode_in_parallel(const TensorView& tensor, const BlobWriter& blob, Bytes out, CodecOptions options,
                          size_t threads) {
  struct Worker {
    std::optional<Encoder> encoder;
    Scratch<std::byte> chunk;
  };
  std::vector<Worker> workers(threads);
  Placer placer(blob.header_bytes());
  parallel_for(blob.tiling().count(), threads, [&](size_t index, size_t id) {
    Worker& worker = workers[id];
    const TileView tile = view_tile(tensor, blob.tiling(), index);
    Bytes chunk;
    try {
      if (!worker.encoder) worker.encoder.emplace(options);
      const size_t room = tile.shape.bytes() + kMaxChunkOverhead;
      chunk = {worker.chunk.reserve(room), room};
      chunk = chunk.first(worker.encoder->encode(tile.shape, tile.data, tile.stride, chunk));
    } catch (...) {
      placer.place(index, 0);  // Later chunks are waiting for this one.
      throw;
    }
    const Bytes home = out.subspan(placer.place(index, chunk.size()), chunk.size());
    map_pages(home);
    std::memcpy(home.data(), chunk.data(), chunk.size());
    blob.add(index, chunk);
  });
  return placer.end();
}

}  // namespace

size_t compress(const TensorView& tensor, std::span<std::byte> out, CodecOptions options, size_t threads) {
  require_host(tensor);
  check_options(options);
  const BlobWriter blob(tensor, out);
  const uint64_t chunks = blob.tiling().count();
  prefer_huge_pages(out);

  const size_t workers = count_workers(threads, chunks);
  const size_t size = workers == 1 ? encode_in_place(tensor, blob, out, options)
                                   : encode_in_parallel(tensor, blob, out, options, workers);
  blob.finish();
  return size;
}

void decompress(std::span<const std::byte> blob, const TensorView& tensor, size_t threads) {
  require_host(tensor);
  const BlobReader reader(blob);
  reader.check_target(tensor);
  const Bytes out{static_cast<std::byte*>(tensor.data), byte_size(tensor.dtype, tensor.shape)};
  prefer_huge_pages(out);

  // Each thread takes runs of neighbouring tiles, so that two seldom fault on the same huge page.
  const size_t chunks = reader.chunks.size();
  std::vector<std::optional<Decoder>> decoders(count_workers(threads, chunks));
  const size_t run = std::clamp<size_t>(chunks / (4 * decoders.size()), 1, 16);
  parallel_for(ceil_div(chunks, run), decoders.size(), [&](size_t item, size_t id) {
    if (!decoders[id]) decoders[id].emplace();
    for (size_t index = item * run; index < std::min(chunks, (item + 1) * run); ++index) {
      const TileView tile = view_tile(tensor, reader.tiling, index);
      if (reader.tiling.tile(index).col == 0) {
        map_pages({tile.data, tile.shape.rows == 1 ? tile.shape.row_bytes() : tile.shape.rows * tile.stride});
      }
      decoders[id]->decode(reader.chunks[index], tile.shape, tile.data, tile.stride);
    }
  });
}

}  // namespace tidemill

// Reads many stored chunks in file order, neighbours in one request, with several requests in flight.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "codec/difference.h"
#include "store/reader.h"

namespace tidemill::snapshot {

inline constexpr size_t kLargestRead = size_t{4} << 20;

struct ChunkRead {
  const store::RankFile* file = nullptr;
  const store::TensorEntry* entry = nullptr;
  uint64_t tile_index = 0;
  size_t tag = 0;    // The caller's.
  ConstBytes bytes;  // Valid while the chunk is visited.
  // The layers under `entry`, and the content checksum that a layer above it expects.
  std::span<const store::Layer> below = {};
  std::optional<uint64_t> expected = {};

  // The tile's chunk in the first of the layers that stores one.
  static ChunkRead in(std::span<const store::Layer> layers, uint64_t tile_index, size_t tag = 0);

  bool is_difference() const { return stored().form == store::ChunkForm::kDifference; }
  const store::ChunkEntry& stored() const { return entry->chunks[tile_index]; }
  codec::Tile tile() const { return entry->tiling.tile(tile_index); }

  // Throws CorruptionError unless this is the chunk that the index means.
  void check_identity() const;
  // And that it is intact, for a caller that will not decode it.
  void check_stored_bytes() const;
  // Errors name the file and the tensor. The second applies a difference to the base that the tile holds.
  void decode(codec::Decoder& decoder, std::byte* data, size_t stride) const;
  void decode(codec::DifferenceDecoder& decoder, std::byte* data, size_t stride) const;
};

// Decodes a chunk of any form, and reads the chunks under a difference itself. One thread at a time.
class TileReader {
 public:
  void decode(const ChunkRead& chunk, std::byte* data, size_t stride);
  // For a chunk whose bytes have not been read.
  void read(ChunkRead chunk, std::byte* data, size_t stride);

 private:
  void decode_one(const ChunkRead& chunk, std::byte* data, size_t stride);

  codec::Decoder decoder_;
  codec::DifferenceDecoder differences_;
  Buffer scratch_;
};

// Calls visit(some chunks, worker) from `threads` threads; `worker` is below that number.
void read_chunks(std::vector<ChunkRead> chunks, size_t threads,
                 const std::function<void(std::span<const ChunkRead>, size_t worker)>& visit);

// Threads for read_chunks. There are more than cores, so that some decode while others wait for the disk.
size_t reading_threads(size_t requested);

}  // namespace tidemill::snapshot

// The index of a file of tensors: what it holds and where each chunk lies. See docs/format.md.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "codec/chunk.h"
#include "codec/tiling.h"
#include "store/box.h"

namespace tidemill::store {

enum class ChunkForm : uint8_t {
  kOwn,
  kDifference,  // From the same tile of the base.
  kSame,        // As that tile. Nothing is stored, and `checksum` is the tile's codec::content_checksum.
};

struct ChunkEntry {
  uint64_t offset = 0;
  uint32_t size = 0;
  uint64_t checksum = 0;
  ChunkForm form = ChunkForm::kOwn;
  // For writers: what the longest chain that passes through this chunk has cost so far.
  uint8_t load = 0;
};

struct TensorEntry {
  std::string name;
  DType dtype = DType::kUInt8;
  Shape global_shape;
  Box box;
  // One of the parts, listed in the manifest, of a tensor that several ranks hold.
  bool shared = false;
  codec::Tiling tiling;
  std::vector<ChunkEntry> chunks;
  // Its checkpoint was thinned, and it has no chunks.
  bool dropped = false;

  codec::ChunkShape shape_of(const codec::Tile& tile) const { return {dtype, tile.rows, tile.cols}; }
  uint64_t stored_bytes() const;
  bool needs_base() const;
};

struct Index {
  // Opaque here. The Python layer keeps the state's structure and its plain values in it.
  std::string metadata;
  std::vector<TensorEntry> tensors;
};

std::string encode_index(const Index& index);

// Every chunk must lie between the header and `index_offset`. Throws CorruptionError, or Error for a feature
// of a newer release. Memory use is bounded by a multiple of bytes.size().
Index decode_index(std::string_view bytes, uint64_t index_offset);

}  // namespace tidemill::store

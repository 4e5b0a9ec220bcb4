// One tile's work, as the host hands it to a kernel. Every pointer is to device memory.
#pragma once

#include "codec/model.h"
#include "tidemill/codec.h"

namespace tidemill::codec {

enum class Kernel : uint8_t {
  // tile -> copy, and copy -> chunk. Sets chunk_bytes and wants_zstd.
  kEncode,
  // If frame_bytes is not 0, makes that zstd frame in `spare` the payload of the raw chunk. Sets chunk_bytes.
  kAdoptFrame,
  // chunk -> tile, or chunk -> spare. A zstd chunk's bytes wait in `spare`, already inflated. Sets intact.
  kDecode,
  kCheck,
};

struct Job {
  // Aligned to grid.width, as is the stride.
  std::byte* tile;
  uint64_t stride;
  // Aligned to 256 bytes, with room for grid.bytes(), that plus kMaxChunkOverhead, and spare_bytes(grid).
  std::byte* copy;
  std::byte* chunk;
  std::byte* spare;
  Grid grid;
  DType dtype;
  FloatLayout layout;
  Codec codec;
  uint32_t chunk_bytes;
  uint32_t frame_bytes;
  bool wants_zstd;
  bool intact;
};

// Each stream is first written to a slot of its own.
constexpr uint32_t slot_words(Grid grid) {
  return lesser(grid.bytes() / 2, kMaxStreamWords);
}

constexpr uint32_t spare_bytes(Grid grid) {
  return grid.bytes() <= kStreamBytes ? grid.bytes() : pieces(grid.bytes(), kStreamBytes) * kStreamBytes;
}

}  // namespace tidemill::codec

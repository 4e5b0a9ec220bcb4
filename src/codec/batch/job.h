// One tile's work, as the host hands it to a kernel. Every pointer is to device memory.
#pragma once

#include "codec/model.h"
#include "tidemill/codec.h"

namespace tidemill::codec {

// One block runs one job, with a warp for each stream.
inline constexpr uint32_t kBlockThreads = kMaxStreams * kLanes;

enum class Kernel : uint8_t {
  // If the job has a Gather, collects its values into `tile`.
  kGather,
  // tile -> copy, and copy -> chunk. Sets checksum, chunk_bytes and wants_zstd.
  kEncode,
  // If frame_bytes is not 0, makes that zstd frame in `spare` the payload of the raw chunk. Sets chunk_bytes.
  kAdoptFrame,
  // Puts each job's output after the one before, from the first job's `spare` on, in steps of kPackedGrain.
  kPack,
  // chunk -> tile, or chunk -> spare. A zstd chunk's bytes wait in `spare`, already inflated. Sets intact.
  kDecode,
  kCheck,
};

inline constexpr uint32_t kPackedGrain = 16;
inline constexpr uint32_t kMaxGatherDims = 8;

// Where the values of one tile lie, in a tensor that is not contiguous.
struct Gather {
  const std::byte* tensor;
  // In row-major order: the tile's first element, and the elements from one of its rows to the next.
  uint64_t first;
  uint64_t row_elements;
  uint32_t cols;
  uint32_t element_bytes;
  uint32_t dims;
  uint64_t shape[kMaxGatherDims];
  uint64_t strides[kMaxGatherDims];

  constexpr const std::byte* element(uint32_t index) const {
    uint64_t rest = first + index / cols * row_elements + index % cols;
    uint64_t offset = 0;
    for (uint32_t dim = dims - 1; dim > 0; --dim) {
      const uint64_t outer = rest / shape[dim];
      offset += (rest - outer * shape[dim]) * strides[dim];
      rest = outer;
    }
    return tensor + (offset + rest * strides[0]) * element_bytes;
  }
};

struct Job {
  // Aligned to grid.width, as is the stride.
  std::byte* tile;
  uint64_t stride;
  // Aligned to 256 bytes, with room for grid.bytes(), that plus kMaxChunkOverhead, and spare_bytes(grid).
  // `copy` also has room for what kPack rounds it up to.
  std::byte* copy;
  std::byte* chunk;
  std::byte* spare;
  const Gather* gather;
  // Of the tile's original bytes, all 64 bits.
  uint64_t checksum;
  Grid grid;
  DType dtype;
  FloatLayout layout;
  Codec codec;
  uint32_t chunk_bytes;
  uint32_t frame_bytes;
  // Such a job has no `copy` or `chunk`, and no output.
  bool only_checksum;
  // Whether zstd runs on the device. If not, kEncode makes no chunk of a tile that wants it.
  bool has_nvcomp;
  bool wants_zstd;
  bool intact;

  // A job's output is its chunk, or else its copy, which the host must encode.
  constexpr bool gives_chunk() const { return intact && !wants_zstd; }
  constexpr uint32_t output_bytes() const {
    return only_checksum ? 0 : gives_chunk() ? chunk_bytes : grid.bytes();
  }
  constexpr uint32_t packed_bytes() const { return pieces(output_bytes(), kPackedGrain) * kPackedGrain; }
};

// Each stream is first written to a slot of its own.
constexpr uint32_t slot_words(Grid grid) {
  return lesser(grid.bytes() / 2, kMaxStreamWords);
}

constexpr uint32_t spare_bytes(Grid grid) {
  return grid.bytes() <= kStreamBytes ? grid.bytes() : pieces(grid.bytes(), kStreamBytes) * kStreamBytes;
}

}  // namespace tidemill::codec

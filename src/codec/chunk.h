// One tile to and from its stored bytes, on the host. An Encoder or Decoder owns a few megabytes of scratch
// at most, and serves one thread at a time.
#pragma once

#include <cstdint>
#include <memory>

#include "base/buffer.h"
#include "tidemill/codec.h"

namespace tidemill::codec {

// The container knows these; a chunk does not repeat them.
struct ChunkShape {
  DType dtype = DType::kUInt8;
  uint32_t rows = 0;
  uint32_t cols = 0;

  size_t row_bytes() const { return size_t{cols} * element_size(dtype); }
  size_t bytes() const { return rows * row_bytes(); }
};

// No chunk is larger than its original bytes plus this.
inline constexpr size_t kMaxChunkOverhead = 64;

// A chunk starts with the checksum of the rest of it. An index that repeats this value is tied to the chunk.
uint64_t chunk_checksum(ConstBytes chunk);

// The checksum of a tile's original bytes, computed from the tile or read from its chunk's header. It does
// not depend on the method or the device. 56 bits are significant.
uint64_t content_checksum(ChunkShape shape, const std::byte* data, size_t stride);
uint64_t content_checksum(ConstBytes chunk);

// Throws for a level that zstd lacks.
void check_options(CodecOptions options);

class Encoder {
 public:
  explicit Encoder(CodecOptions options);
  ~Encoder();

  // Rows start `stride` bytes apart and must not change during the call. `out` has room for
  // shape.bytes() + kMaxChunkOverhead. Neither needs any alignment. Returns the chunk's size.
  size_t encode(ChunkShape shape, const std::byte* data, size_t stride, Bytes out);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

class Decoder {
 public:
  Decoder();
  ~Decoder();

  // Checks both checksums, and reads nothing outside `chunk`. Throws CorruptionError for damage, after which
  // the tile holds unspecified bytes, and a plain Error for an intact chunk of an unknown method.
  void decode(ConstBytes chunk, ChunkShape shape, std::byte* data, size_t stride);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace tidemill::codec

// One tile to and from its difference from a base tile of the same shape, on the host. An encoder or decoder
// owns a few megabytes of scratch at most, and serves one thread at a time.
#pragma once

#include <memory>
#include <optional>

#include "codec/chunk.h"

namespace tidemill::codec {

// A tile's values in memory. Rows start `stride` bytes apart, and need no alignment.
struct TileBytes {
  const std::byte* data;
  size_t stride;
};

// Whether only a DifferenceDecoder reads this chunk. Throws if its header is cut short.
bool is_difference(ConstBytes chunk);

class DifferenceEncoder {
 public:
  DifferenceEncoder();
  ~DifferenceEncoder();

  // Roughly the chunk's size, from a glance at a few values.
  size_t estimate(ChunkShape shape, TileBytes values, TileBytes base);

  // `out` has room for shape.bytes() + kMaxChunkOverhead. Returns the chunk's size, or nothing if it would
  // not be under `limit` bytes, which a sample may decide. The chunk has the usual header, so
  // content_checksum gives that of `values`.
  std::optional<size_t> encode(ChunkShape shape, TileBytes values, TileBytes base, size_t limit, Bytes out);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

class DifferenceDecoder {
 public:
  DifferenceDecoder();
  ~DifferenceDecoder();

  // `base` may be the very tile that is written. Checks and throws as Decoder does; with a wrong base the
  // result fails its checksum.
  void decode(ConstBytes chunk, ChunkShape shape, TileBytes base, std::byte* data, size_t stride);

  // The same, but returns false if the chunk is intact and does not give its original: the base is wrong.
  bool try_decode(ConstBytes chunk, ChunkShape shape, TileBytes base, std::byte* data, size_t stride);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace tidemill::codec

// Stores a tile as the smaller of a plain chunk and a difference, and seldom has to write both to know which.
// It owns its coders' scratch, and serves one thread at a time.
#pragma once

#include "codec/difference.h"
#include "codec/plain_floor.h"

namespace tidemill::codec {

class ChoosingEncoder {
 public:
  explicit ChoosingEncoder(CodecOptions options) : plain_(options), floor_(options.codec) {}

  // As Encoder::encode, which is all that it does without a base.
  size_t encode(ChunkShape shape, TileBytes values, std::optional<TileBytes> base, Bytes out);

 private:
  Encoder plain_;
  PlainFloor floor_;
  std::optional<DifferenceEncoder> difference_;
  Scratch<std::byte> spare_;
};

}  // namespace tidemill::codec

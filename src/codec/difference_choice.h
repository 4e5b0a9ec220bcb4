// Stores a tile as the smaller of a plain chunk and a difference, and seldom has to write both to know which.
// It owns its coders' scratch, and serves one thread at a time.
#pragma once

#include "codec/ans_encoder.h"
#include "codec/difference.h"

namespace tidemill::codec {

class ChoosingEncoder {
 public:
  explicit ChoosingEncoder(CodecOptions options) : codec_(options.codec), plain_(options) {}

  // As Encoder::encode, which is all that it does without a base.
  size_t encode(ChunkShape shape, TileBytes values, std::optional<TileBytes> base, Bytes out);

  // A size that the plain chunk is not under.
  size_t plain_floor(ChunkShape shape, TileBytes values);

 private:
  Codec codec_;
  Encoder plain_;
  AnsEncoder surveyor_{best_kernels()};
  std::optional<DifferenceEncoder> difference_;
  Scratch<std::byte> spare_;
};

}  // namespace tidemill::codec

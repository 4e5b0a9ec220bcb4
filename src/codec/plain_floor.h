// Sizes that a tile's plain chunk is not under, found without writing it. A difference below one of them is
// the smaller form. It serves one thread at a time.
#pragma once

#include "codec/ans_encoder.h"
#include "codec/difference.h"

namespace tidemill::codec {

class PlainFloor {
 public:
  explicit PlainFloor(Codec codec) : codec_(codec) {}

  // Zero if nothing is known. It stops looking for a higher floor once it has passed `wanted`, and does not
  // start if that is plainly out of reach.
  size_t find(ChunkShape shape, TileBytes values, size_t wanted);

 private:
  Codec codec_;
  AnsEncoder surveyor_{best_kernels()};
};

}  // namespace tidemill::codec

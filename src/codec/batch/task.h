// What a device is asked to do with one tile, and what comes of it.
#pragma once

#include <optional>

#include "codec/batch/job.h"
#include "codec/blob.h"

namespace tidemill::codec {

struct EncodeTask {
  TileView tile;
  // For a tensor that is not contiguous, in place of the tile's address and stride.
  std::optional<Gather> gather = {};
  bool only_checksum = false;
};

enum class Form : uint8_t {
  kChunk,
  // The tile's values, packed, for the host to encode.
  kValues,
  // No bytes.
  kChecksum,
};

struct Output {
  Form form;
  // Device memory. A batch's outputs follow one another, each starting at a multiple of kPackedGrain.
  ConstBytes bytes;
  // As content_checksum gives it, of the tile when the device read it.
  uint64_t checksum;
};

}  // namespace tidemill::codec

// Lossless compression of one tensor. Every function may be called from any thread.
#pragma once

#include <cstdint>
#include <string_view>

#include "tidemill/tensor.h"

namespace tidemill {

enum class Codec : uint8_t { kAuto, kAns, kZstd, kNone };

// "auto", "ans", "zstd" or "none".
Codec codec_from_name(std::string_view name);

struct CodecOptions {
  Codec codec = Codec::kAuto;
  int zstd_level = 1;
};

}  // namespace tidemill

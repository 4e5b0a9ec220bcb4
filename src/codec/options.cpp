#include <zstd.h>

#include "base/fail.h"
#include "codec/chunk.h"

namespace tidemill {

Codec codec_from_name(std::string_view name) {
  if (name == "auto") return Codec::kAuto;
  if (name == "ans") return Codec::kAns;
  if (name == "zstd") return Codec::kZstd;
  if (name == "none") return Codec::kNone;
  fail("unknown codec '{}': choose auto, ans, zstd or none", name);
}

void codec::check_options(CodecOptions options) {
  if (options.zstd_level < ZSTD_minCLevel() || options.zstd_level > ZSTD_maxCLevel()) {
    fail("zstd's level must be from {} to {}, not {}", ZSTD_minCLevel(), ZSTD_maxCLevel(),
         options.zstd_level);
  }
}

}  // namespace tidemill

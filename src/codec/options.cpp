#include "base/fail.h"
#include "tidemill/codec.h"

namespace tidemill {

Codec codec_from_name(std::string_view name) {
  if (name == "auto") return Codec::kAuto;
  if (name == "ans") return Codec::kAns;
  if (name == "zstd") return Codec::kZstd;
  if (name == "none") return Codec::kNone;
  fail("unknown codec '{}': choose auto, ans, zstd or none", name);
}

}  // namespace tidemill

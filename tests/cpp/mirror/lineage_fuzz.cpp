// A run mark is either refused, or read as exactly what it says.
#include <cstdlib>

#include "mirror/lineage.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace tidemill::mirror;
  const std::string bytes(reinterpret_cast<const char*>(data), size);
  for (const std::string& text : {bytes, "tidemill-run 1 0123456789abcdef\nanchor " + bytes}) {
    const std::optional<Lineage> lineage = decode_lineage(text);
    if (lineage && encode_lineage(*lineage) != text) std::abort();
  }
  return 0;
}

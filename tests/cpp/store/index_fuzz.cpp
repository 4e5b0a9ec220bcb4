// Feeds the index and manifest parsers directly, since mutation would never get past a file's checksums.
#include <cstdlib>

#include "store/index.h"
#include "store/manifest.h"
#include "tidemill/error.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace tidemill;
  if (size == 0) return 0;
  const std::string_view bytes(reinterpret_cast<const char*>(data) + 1, size - 1);
  try {
    const store::Index index = store::decode_index(bytes, store::kHeaderBytes + data[0]);
    for (const store::TensorEntry& entry : index.tensors) {
      for (size_t i = 0; i < entry.chunks.size(); ++i) {
        if (entry.shape_of(entry.tiling.tile(i)).bytes() > codec::kMaxTileBytes) std::abort();
      }
    }
    if (store::encode_index(index).size() > bytes.size()) std::abort();
  } catch (const Error&) {
    // Refusing is right; anything else is a finding.
  }
  try {
    for (const store::TensorPieces& tensor : store::decode_manifest(bytes).shared) {
      for (const store::Piece& piece : tensor.pieces)
        store::intersection(piece.box, store::Box::whole(tensor.shape));
    }
  } catch (const Error&) {
    // As above.
  }
  return 0;
}

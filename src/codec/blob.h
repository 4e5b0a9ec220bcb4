// The container that `compress` writes: a header with an index, then one tensor's chunks.
// "Blobs" in docs/format.md specifies it.
#pragma once

#include <vector>

#include "codec/chunk.h"
#include "codec/tiling.h"

namespace tidemill::codec {

// A tile where it lies, in host or device memory.
struct TileView {
  ChunkShape shape;
  std::byte* data = nullptr;
  size_t stride = 0;
};

TileView view_tile(const TensorView& tensor, const Tiling& tiling, uint64_t index);
std::vector<TileView> view_tiles(const TensorView& tensor, const Tiling& tiling);

// Throws unless the two have one dtype and shape.
void check_base(const TensorView& tensor, const TensorView& base);

class BlobWriter {
 public:
  // Throws if `out` is smaller than compress_bound(tensor).
  BlobWriter(const TensorView& tensor, Bytes out);

  const Tiling& tiling() const { return tiling_; }
  // Where the first chunk goes. Each of the others follows the one before.
  size_t header_bytes() const { return header_bytes_; }
  // Enters a chunk in the index. Threads may add different chunks at once.
  void add(uint64_t index, ConstBytes chunk) const;
  // Every chunk is in its place by now.
  void finish() const;

 private:
  Tiling tiling_;
  Bytes out_;
  size_t index_;
  size_t header_bytes_;
};

// Checks the header, and that the chunks are those that it names. The blob must outlive the reader.
struct BlobReader {
  explicit BlobReader(ConstBytes blob);

  // Throws unless `target` has the stored dtype and shape, and there is such a base if the blob needs one.
  void check_target(const TensorView& target, const TensorView* base = nullptr) const;

  TensorView tensor;
  Tiling tiling;
  std::vector<ConstBytes> chunks;
  bool needs_base = false;
};

}  // namespace tidemill::codec

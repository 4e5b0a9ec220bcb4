#include "codec/blob.h"

#include <algorithm>
#include <array>

#include "base/dtype.h"
#include "base/fail.h"
#include "codec/difference.h"
#include "codec/envelope.h"

namespace tidemill {
namespace codec {
namespace {

constexpr std::array<char, 4> kMagic{'T', 'D', 'M', 'Z'};
constexpr uint8_t kPlainVersion = 1;
// The same layout, in which some chunks are differences.
constexpr uint8_t kBaseVersion = 2;
constexpr size_t kEntryBytes = 12;

// Every version keeps the magic, the version and header_bytes here, and ends its header with the checksum.
struct Preamble {
  std::array<char, 4> magic;
  uint8_t version;
  uint8_t dtype;
  uint16_t dimensions;
  uint64_t header_bytes;
  uint64_t cols;
  uint32_t tile_rows;
  uint32_t tile_cols;
};
static_assert(sizeof(Preamble) == 32);

size_t index_offset(size_t dimensions) {
  return sizeof(Preamble) + 8 * dimensions;
}

size_t header_size(size_t dimensions, uint64_t chunks) {
  return index_offset(dimensions) + kEntryBytes * chunks + 8;
}

Preamble read_preamble(ConstBytes blob) {
  if (blob.size() < header_size(0, 0) || load<Preamble>(blob.data()).magic != kMagic) {
    fail<CorruptionError>("these {} bytes are not from tidemill.compress, or their start is damaged",
                          blob.size());
  }
  const auto preamble = load<Preamble>(blob.data());
  const uint64_t size = preamble.header_bytes;
  if (size < header_size(0, 0) || size > blob.size() ||
      checksum(blob.first(size - 8)) != load<uint64_t>(&blob[size - 8])) {
    fail<CorruptionError>("the header of a compressed tensor is damaged or cut short");
  }
  if (preamble.version != kPlainVersion && preamble.version != kBaseVersion) {
    fail("a compressed tensor has format version {}, and this tidemill reads up to {}; upgrade it",
         preamble.version, kBaseVersion);
  }
  return preamble;
}

[[noreturn]] void fail_inconsistent() {
  fail<CorruptionError>("the header of a compressed tensor contradicts itself");
}

}  // namespace

TileView view_tile(const TensorView& tensor, const Tiling& tiling, uint64_t index) {
  const Tile tile = tiling.tile(index);
  const size_t size = element_size(tensor.dtype);
  return {{tensor.dtype, tile.rows, tile.cols},
          static_cast<std::byte*>(tensor.data) + (tile.row * tiling.cols + tile.col) * size,
          tiling.cols * size};
}

std::vector<TileView> view_tiles(const TensorView& tensor, const Tiling& tiling) {
  std::vector<TileView> tiles(tiling.count());
  for (size_t i = 0; i < tiles.size(); ++i) tiles[i] = view_tile(tensor, tiling, i);
  return tiles;
}

void check_base(const TensorView& tensor, const TensorView& base) {
  if (base.dtype != tensor.dtype || base.shape != tensor.shape) {
    fail("the base must have the tensor's dtype and shape, {}, but it is {}",
         describe(tensor.dtype, tensor.shape), describe(base.dtype, base.shape));
  }
}

BlobWriter::BlobWriter(const TensorView& tensor, Bytes out)
    : tiling_(Tiling::choose(tensor.dtype, tensor.shape)),
      out_(out),
      index_(index_offset(tensor.shape.size())),
      header_bytes_(header_size(tensor.shape.size(), tiling_.count())) {
  if (out.size() < compress_bound(tensor)) {
    fail("compressing {} needs room for {} bytes, not {}", describe(tensor.dtype, tensor.shape),
         compress_bound(tensor), out.size());
  }
  store(out.data(), Preamble{kMagic, kPlainVersion, static_cast<uint8_t>(tensor.dtype),
                             static_cast<uint16_t>(tensor.shape.size()), header_bytes_, tiling_.cols,
                             tiling_.tile_rows, tiling_.tile_cols});
  for (size_t i = 0; i < tensor.shape.size(); ++i) store(&out[index_offset(i)], tensor.shape[i]);
}

void BlobWriter::add(uint64_t index, ConstBytes chunk) const {
  store(&out_[index_ + kEntryBytes * index], static_cast<uint32_t>(chunk.size()));
  store(&out_[index_ + kEntryBytes * index + 4], chunk_checksum(chunk));
}

void BlobWriter::finish() const {
  for (size_t index = 0, at = header_bytes_; index < tiling_.count(); ++index) {
    if (is_difference(out_.subspan(at))) store(&out_[offsetof(Preamble, version)], kBaseVersion);
    at += load<uint32_t>(&out_[index_ + kEntryBytes * index]);
  }
  store(&out_[header_bytes_ - 8], checksum(out_.first(header_bytes_ - 8)));
}

BlobReader::BlobReader(ConstBytes blob) {
  const Preamble preamble = read_preamble(blob);
  const auto dtype = dtype_from_code(preamble.dtype);
  if (!dtype)
    fail("a compressed tensor has dtype number {}, which this tidemill does not know; upgrade it",
         preamble.dtype);
  if (header_size(preamble.dimensions, 0) > preamble.header_bytes) fail_inconsistent();
  needs_base = preamble.version == kBaseVersion;
  tensor.dtype = *dtype;
  for (size_t i = 0; i < preamble.dimensions; ++i)
    tensor.shape.push_back(load<int64_t>(&blob[index_offset(i)]));

  const auto bytes = checked_byte_size(tensor.dtype, tensor.shape);
  if (!bytes) fail_inconsistent();
  const uint64_t rows = preamble.cols == 0 ? 0 : *bytes / element_size(tensor.dtype) / preamble.cols;
  tiling = {rows, preamble.cols, preamble.tile_rows, preamble.tile_cols};
  if (!tiling.fits(tensor.dtype, tensor.shape) ||
      preamble.header_bytes != header_size(preamble.dimensions, tiling.count())) {
    fail_inconsistent();
  }

  chunks.resize(tiling.count());
  const std::byte* entry = &blob[index_offset(preamble.dimensions)];
  ConstBytes rest = blob.subspan(preamble.header_bytes);
  for (size_t i = 0; i < chunks.size(); ++i, entry += kEntryBytes) {
    const auto size = load<uint32_t>(entry);
    if (size > rest.size())
      fail<CorruptionError>("a compressed tensor is cut short in chunk {} of {}", i + 1, chunks.size());
    chunks[i] = rest.first(size);
    if (chunk_checksum(chunks[i]) != load<uint64_t>(entry + 4)) {
      fail<CorruptionError>("chunk {} of {} in a compressed tensor is not the one that its index names",
                            i + 1, chunks.size());
    }
    rest = rest.subspan(size);
  }
  if (!rest.empty()) fail<CorruptionError>("{} stray bytes follow a compressed tensor", rest.size());
}

void BlobReader::check_target(const TensorView& target, const TensorView* base) const {
  if (base != nullptr) {
    check_base(tensor, *base);
  } else if (needs_base) {
    fail("cannot decompress {} without its base; pass the base that it was compressed with",
         describe(tensor.dtype, tensor.shape));
  }
  if (target.dtype != tensor.dtype || target.shape != tensor.shape) {
    fail("cannot decompress {} into {}", describe(tensor.dtype, tensor.shape),
         describe(target.dtype, target.shape));
  }
}

}  // namespace codec

size_t compress_bound(const TensorView& tensor) {
  const uint64_t chunks = codec::Tiling::choose(tensor.dtype, tensor.shape).count();
  return codec::header_size(tensor.shape.size(), chunks) + byte_size(tensor.dtype, tensor.shape) +
         chunks * codec::kChunkHeaderBytes + codec::kMaxChunkOverhead;
}

TensorView describe_blob(std::span<const std::byte> blob) {
  return codec::BlobReader(blob).tensor;
}

}  // namespace tidemill

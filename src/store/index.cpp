#include "store/index.h"

#include "store/container.h"
#include "store/required_features.h"
#include "store/wire.h"

namespace tidemill::store {
namespace {

constexpr size_t kSmallestChunkEntry = 10;
constexpr size_t kSmallestTensorEntry = 10;

TensorEntry decode_entry(WireReader& in, uint64_t index_offset) {
  TensorEntry entry;
  entry.name = in.text();
  entry.dtype = in.dtype();
  entry.shared = in.number(1) == 1;
  entry.global_shape = in.shape();
  entry.box.offset = in.shape();
  entry.box.shape = in.shape();
  entry.tiling.rows = in.number();
  entry.tiling.cols = in.number();
  entry.tiling.tile_rows = in.number(UINT32_MAX);
  entry.tiling.tile_cols = in.number(UINT32_MAX);
  if (!checked_byte_size(entry.dtype, entry.global_shape) || !entry.box.within(entry.global_shape) ||
      !entry.tiling.fits(entry.dtype, entry.box.shape) ||
      entry.tiling.count() > in.remaining() / kSmallestChunkEntry) {
    fail<CorruptionError>("the index gives a tensor an impossible shape");
  }
  entry.chunks.resize(entry.tiling.count());
  for (ChunkEntry& chunk : entry.chunks) {
    chunk.offset = in.number(index_offset);
    chunk.size = in.number(codec::kMaxTileBytes + codec::kMaxChunkOverhead);
    chunk.checksum = in.word();
    if (chunk.offset < kHeaderBytes || chunk.size < sizeof chunk.checksum ||
        chunk.size > index_offset - chunk.offset) {
      fail<CorruptionError>("the index places a chunk outside the file");
    }
  }
  return entry;
}

}  // namespace

uint64_t TensorEntry::stored_bytes() const {
  uint64_t bytes = 0;
  for (const ChunkEntry& chunk : chunks) bytes += chunk.size;
  return bytes;
}

std::string encode_index(const Index& index) {
  WireWriter out;
  write_features(out);
  out.text(index.metadata);
  out.number(index.tensors.size());
  for (const TensorEntry& entry : index.tensors) {
    out.text(entry.name);
    out.dtype(entry.dtype);
    out.number(entry.shared ? 1 : 0);
    out.shape(entry.global_shape);
    out.shape(entry.box.offset);
    out.shape(entry.box.shape);
    out.number(entry.tiling.rows);
    out.number(entry.tiling.cols);
    out.number(entry.tiling.tile_rows);
    out.number(entry.tiling.tile_cols);
    for (const ChunkEntry& chunk : entry.chunks) {
      out.number(chunk.offset);
      out.number(chunk.size);
      out.word(chunk.checksum);
    }
  }
  return out.take();
}

Index decode_index(std::string_view bytes, uint64_t index_offset) {
  WireReader in(bytes);
  read_features(in);
  Index index;
  index.metadata = in.text();
  uint64_t chunk_bytes = 0;
  for (size_t left = in.count(kSmallestTensorEntry); left > 0; --left) {
    chunk_bytes += index.tensors.emplace_back(decode_entry(in, index_offset)).stored_bytes();
  }
  in.expect_end();
  if (kHeaderBytes + chunk_bytes != index_offset) {
    fail<CorruptionError>("the index accounts for {} bytes of chunks, and the file has {}", chunk_bytes,
                          index_offset - kHeaderBytes);
  }
  return index;
}

}  // namespace tidemill::store

#include "store/index.h"

#include "store/container.h"
#include "store/required_features.h"
#include "store/wire.h"

namespace tidemill::store {
namespace {

constexpr size_t kSmallestChunkEntry = 10;
constexpr size_t kSmallestTensorEntry = 10;

ChunkEntry decode_chunk(WireReader& in, uint64_t index_offset, bool differences) {
  ChunkEntry chunk;
  if (differences) chunk.form = static_cast<ChunkForm>(in.number(uint64_t(ChunkForm::kSame)));
  if (chunk.form != ChunkForm::kOwn) chunk.load = in.number(UINT8_MAX);
  if (chunk.form != ChunkForm::kSame) {
    chunk.offset = in.number(index_offset);
    chunk.size = in.number(codec::kMaxTileBytes + codec::kMaxChunkOverhead);
    if (chunk.offset < kHeaderBytes || chunk.size < sizeof chunk.checksum ||
        chunk.size > index_offset - chunk.offset) {
      fail<CorruptionError>("the index places a chunk outside the file");
    }
  }
  chunk.checksum = in.word();
  return chunk;
}

void encode_chunk(WireWriter& out, const ChunkEntry& chunk, bool differences) {
  if (differences) out.number(uint64_t(chunk.form));
  if (chunk.form != ChunkForm::kOwn) out.number(chunk.load);
  if (chunk.form != ChunkForm::kSame) {
    out.number(chunk.offset);
    out.number(chunk.size);
  }
  out.word(chunk.checksum);
}

TensorEntry decode_entry(WireReader& in, uint64_t index_offset, const Features& features) {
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
  entry.dropped = features.contains(kThinnedFeature) && in.number(1) == 1;
  if (!checked_byte_size(entry.dtype, entry.global_shape) || !entry.box.within(entry.global_shape) ||
      !entry.tiling.fits(entry.dtype, entry.box.shape) ||
      (!entry.dropped && entry.tiling.count() > in.remaining() / kSmallestChunkEntry)) {
    fail<CorruptionError>("the index gives a tensor an impossible shape");
  }
  entry.chunks.resize(entry.dropped ? 0 : entry.tiling.count());
  const bool differences = features.contains(kDifferencesFeature);
  for (ChunkEntry& chunk : entry.chunks) chunk = decode_chunk(in, index_offset, differences);
  return entry;
}

}  // namespace

uint64_t TensorEntry::stored_bytes() const {
  uint64_t bytes = 0;
  for (const ChunkEntry& chunk : chunks) bytes += chunk.size;
  return bytes;
}

bool TensorEntry::needs_base() const {
  return std::ranges::any_of(chunks, [](const ChunkEntry& chunk) { return chunk.form != ChunkForm::kOwn; });
}

std::string encode_index(const Index& index) {
  const bool differences = std::ranges::any_of(index.tensors, &TensorEntry::needs_base);
  const bool thinned = std::ranges::any_of(index.tensors, &TensorEntry::dropped);
  Features features;
  if (differences) features.insert(kDifferencesFeature);
  if (thinned) features.insert(kThinnedFeature);
  WireWriter out;
  write_features(out, features);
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
    if (thinned) out.number(entry.dropped ? 1 : 0);
    for (const ChunkEntry& chunk : entry.chunks) encode_chunk(out, chunk, differences);
  }
  return out.take();
}

Index decode_index(std::string_view bytes, uint64_t index_offset) {
  WireReader in(bytes);
  const Features features = read_features(in, {kDifferencesFeature, kThinnedFeature});
  Index index;
  index.metadata = in.text();
  uint64_t chunk_bytes = 0;
  for (size_t left = in.count(kSmallestTensorEntry); left > 0; --left) {
    chunk_bytes += index.tensors.emplace_back(decode_entry(in, index_offset, features)).stored_bytes();
  }
  in.expect_end();
  if (kHeaderBytes + chunk_bytes != index_offset) {
    fail<CorruptionError>("the index accounts for {} bytes of chunks, and the file has {}", chunk_bytes,
                          index_offset - kHeaderBytes);
  }
  return index;
}

}  // namespace tidemill::store

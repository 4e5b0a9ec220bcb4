#include "codec/envelope.h"

#include "base/fail.h"
#include "codec/chunk.h"
#include "codec/elements.h"

namespace tidemill::codec {
namespace {

void require_header(ConstBytes chunk) {
  if (chunk.size() < kChunkHeaderBytes) {
    fail<CorruptionError>("a chunk of {} bytes is shorter than its own header", chunk.size());
  }
}

}  // namespace

uint64_t checksum(ConstBytes bytes) {
  return best_kernels().digest({bytes.data(), bytes.size()}).checksum;
}

uint64_t chunk_checksum(ConstBytes chunk) {
  require_header(chunk);
  return load<uint64_t>(chunk.data());
}

uint64_t content_checksum(ChunkShape shape, const std::byte* data, size_t stride) {
  return best_kernels().digest({data, grid_of(shape).row_bytes(), shape.rows, stride}).checksum >> 8;
}

uint64_t content_checksum(ConstBytes chunk) {
  require_header(chunk);
  return load<uint64_t>(&chunk[8]) >> 8;
}

Method method_of(ConstBytes chunk) {
  require_header(chunk);
  return static_cast<Method>(chunk[8]);
}

void seal(Bytes chunk, Method method, uint64_t original_checksum) {
  store(&chunk[8], method_word(method, original_checksum));
  store(chunk.data(), checksum(chunk.subspan(8)));
}

void require(Verdict verdict, ConstBytes chunk) {
  if (verdict == Verdict::kIntact) return;
  const auto method = static_cast<int>(method_of(chunk));
  switch (verdict) {
    case Verdict::kStoredMismatch:
      fail<CorruptionError>("a chunk's {} stored bytes do not match their checksum", chunk.size());
    case Verdict::kUnknownMethod:
      if (method_of(chunk) == Method::kDifference)
        fail("a chunk is a difference from a base, and cannot be decoded without it");
      fail("a chunk uses compression method {}, which this tidemill does not know; upgrade it", method);
    case Verdict::kOriginalMismatch:
      fail<CorruptionError>("a chunk decodes to bytes that do not match the checksum of the original");
    default:
      fail<CorruptionError>("a chunk of method {} is malformed, or belongs to a tile of another shape",
                            method);
  }
}

void copy_rows(Rows from, std::byte* to, size_t stride) {
  if (from.stride == from.row_bytes && stride == from.row_bytes)
    from = {from.data, from.row_bytes * from.count};
  for (size_t row = 0; row < from.count; ++row) {
    std::memcpy(to + row * stride, from.data + row * from.stride, from.row_bytes);
  }
}

}  // namespace tidemill::codec

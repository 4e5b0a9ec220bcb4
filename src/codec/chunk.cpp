#include "codec/chunk.h"

#include <xxhash.h>

#include <cstring>

#include "base/fail.h"

namespace tidemill::codec {
namespace {

constexpr size_t kHeader = 16;

}  // namespace

uint64_t chunk_checksum(ConstBytes chunk) {
  if (chunk.size() < kHeader) fail<CorruptionError>("a chunk of {} bytes is cut short", chunk.size());
  uint64_t value = 0;
  std::memcpy(&value, chunk.data(), 8);
  return value;
}

struct Encoder::State {};
Encoder::Encoder(CodecOptions /*options*/) {}
Encoder::~Encoder() = default;

size_t Encoder::encode(ChunkShape shape, const std::byte* data, size_t stride, Bytes out) {
  for (size_t row = 0; row < shape.rows; ++row) {
    std::memcpy(&out[kHeader + row * shape.row_bytes()], data + row * stride, shape.row_bytes());
  }
  std::memset(&out[8], 0, 8);
  const uint64_t stored = XXH3_64bits(&out[8], shape.bytes() + 8);
  std::memcpy(out.data(), &stored, 8);
  return kHeader + shape.bytes();
}

struct Decoder::State {};
Decoder::Decoder() = default;
Decoder::~Decoder() = default;

void Decoder::decode(ConstBytes chunk, ChunkShape shape, std::byte* data, size_t stride) {
  if (chunk.size() != kHeader + shape.bytes() ||
      chunk_checksum(chunk) != XXH3_64bits(&chunk[8], chunk.size() - 8)) {
    fail<CorruptionError>("a chunk's stored bytes do not match their checksum");
  }
  for (size_t row = 0; row < shape.rows; ++row) {
    std::memcpy(data + row * stride, &chunk[kHeader + row * shape.row_bytes()], shape.row_bytes());
  }
}

}  // namespace tidemill::codec

#include "codec/difference_choice.h"

namespace tidemill::codec {

size_t ChoosingEncoder::encode(ChunkShape shape, TileBytes values, std::optional<TileBytes> base, Bytes out) {
  if (!base) return plain_.encode(shape, values.data, values.stride, out);
  if (!difference_) difference_.emplace();
  const size_t guess = difference_->estimate(shape, values, *base);
  const size_t floor = floor_.find(shape, values, guess + guess / 32);
  if (const auto size = difference_->encode(shape, values, *base, floor, out)) return *size;

  const size_t plain_size = plain_.encode(shape, values.data, values.stride, out);
  const size_t room = shape.bytes() + kMaxChunkOverhead;
  const auto size = difference_->encode(shape, values, *base, plain_size, {spare_.reserve(room), room});
  if (size) std::memcpy(out.data(), spare_.data(), *size);
  return size.value_or(plain_size);
}

}  // namespace tidemill::codec

#include "codec/difference_choice.h"

#include "codec/elements.h"

namespace tidemill::codec {

size_t ChoosingEncoder::encode(ChunkShape shape, TileBytes values, std::optional<TileBytes> base, Bytes out) {
  if (!base) return plain_.encode(shape, values.data, values.stride, out);
  if (!difference_) difference_.emplace();
  if (const auto size = difference_->encode(shape, values, *base, plain_floor(shape, values), out))
    return *size;

  const size_t plain_size = plain_.encode(shape, values.data, values.stride, out);
  const size_t room = shape.bytes() + kMaxChunkOverhead;
  const auto size = difference_->encode(shape, values, *base, plain_size, {spare_.reserve(room), room});
  if (size) std::memcpy(out.data(), spare_.data(), *size);
  return size.value_or(plain_size);
}

// Unless zstd is tried, a float's sign and all but the top of its mantissa are stored as they are, wherever
// any value sets them. The bits that a few rows set are a lower bound on those.
size_t ChoosingEncoder::plain_floor(ChunkShape shape, TileBytes values) {
  const Grid grid = grid_of(shape);
  const FloatLayout layout = float_layout(shape.dtype);
  if (codec_ == Codec::kNone) return grid.bytes();
  if (codec_ == Codec::kZstd || !layout.is_float() || grid.bytes() < kMinAnsBytes || grid.width == 1)
    return 0;

  const size_t start = std::min(grid.row_bytes(), 256U);
  if (std::memcmp(values.data, values.data + grid.width, start - grid.width) == 0) return 0;
  const uint64_t used = best_kernels().digest({values.data, start}).used;
  surveyor_.survey(grid, layout, {values.data, grid.row_bytes(), grid.rows, values.stride}, used);
  if (codec_ == Codec::kAuto && surveyor_.finds_repeats()) return 0;
  const Survey& survey = surveyor_.surveyed();
  return size_t{survey.values()} * count_ones(survey.open(kFineKey, 0).plain) / 8;
}

}  // namespace tidemill::codec

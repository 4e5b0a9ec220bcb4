#include "snapshot/live_tensor.h"

#include <xxhash.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "base/dtype.h"
#include "base/fail.h"
#include "base/first_error.h"

namespace tidemill::snapshot {
namespace {

// Calls copy(element's address, its position in the run, size), with a size known at compile time.
template <size_t kSize, typename Copy>
void walk_strided(const LiveTensor& tensor, uint64_t start, uint64_t count, const Copy& copy) {
  const Shape& shape = tensor.view.shape;
  const uint64_t width = shape.back();
  const int64_t step = tensor.strides.back() * kSize;
  for (uint64_t done = 0; done < count;) {
    auto* element = static_cast<std::byte*>(tensor.view.data);
    uint64_t rest = start + done;
    for (size_t d = shape.size(); d-- > 0; rest /= shape[d])
      element += rest % shape[d] * tensor.strides[d] * kSize;
    const uint64_t run = std::min(count - done, width - (start + done) % width);
    for (uint64_t i = 0; i < run; ++i) copy(element + i * step, (done + i) * kSize, kSize);
    done += run;
  }
}

template <typename Copy>
void for_each_strided(const LiveTensor& tensor, uint64_t start, uint64_t count, const Copy& copy) {
  switch (element_size(tensor.view.dtype)) {
    case 1:
      return walk_strided<1>(tensor, start, count, copy);
    case 2:
      return walk_strided<2>(tensor, start, count, copy);
    case 4:
      return walk_strided<4>(tensor, start, count, copy);
    case 8:
      return walk_strided<8>(tensor, start, count, copy);
    default:
      return walk_strided<16>(tensor, start, count, copy);
  }
}

}  // namespace

std::byte* LiveTensor::address(uint64_t element) const {
  return static_cast<std::byte*>(view.data) + element * element_size(view.dtype);
}

codec::EncodeTask LiveTensor::task(const codec::Tiling& tiling, uint32_t index) const {
  codec::EncodeTask task{codec::view_tile(view, tiling, index)};
  if (dense()) return task;
  if (strides.size() > codec::kMaxGatherDims) {
    fail("a tensor on a GPU that is not contiguous may have {} dimensions, not {}", codec::kMaxGatherDims,
         strides.size());
  }
  const codec::Tile tile = tiling.tile(index);
  codec::Gather& where = task.gather.emplace();
  where.tensor = address(0);
  where.first = tile.row * tiling.cols + tile.col;
  where.row_elements = tiling.cols;
  where.cols = tile.cols;
  where.element_bytes = element_size(view.dtype);
  where.dims = strides.size();
  std::ranges::copy(view.shape, where.shape);
  std::ranges::copy(strides, where.strides);
  return task;
}

void LiveTensor::read(uint64_t start, uint64_t count, std::byte* out) const {
  if (dense()) {
    std::memcpy(out, address(start), count * element_size(view.dtype));
  } else if (backing) {
    backing->read(start, count, out);
  } else {
    for_each_strided(*this, start, count, [out](std::byte* element, size_t at, size_t size) {
      std::memcpy(out + at, element, size);
    });
  }
}

void LiveTensor::write(uint64_t start, uint64_t count, const std::byte* in) const {
  if (dense()) {
    std::memcpy(address(start), in, count * element_size(view.dtype));
  } else if (backing) {
    backing->write(start, count, in);
  } else {
    for_each_strided(*this, start, count, [in](std::byte* element, size_t at, size_t size) {
      std::memcpy(element, in + at, size);
    });
  }
}

void LiveTensor::read_tile(const codec::Tiling& tiling, const codec::Tile& tile, std::byte* out) const {
  const uint64_t first = tile.row * tiling.cols + tile.col;
  if (tile.cols == tiling.cols) return read(first, uint64_t{tile.rows} * tile.cols, out);
  const size_t row_bytes = tile.cols * element_size(view.dtype);
  for (uint64_t row = 0; row < tile.rows; ++row)
    read(first + row * tiling.cols, tile.cols, out + row * row_bytes);
}

void write_and_flush(std::span<Backing* const> backings, const std::function<void()>& write) {
  FirstError error;
  error.attempt(write);
  for (Backing* backing : backings) {
    if (backing != nullptr) error.attempt([&] { backing->flush(); });
  }
  error.rethrow();
}

SamplePoints::SamplePoints(const LiveTensor& tensor) {
  const Shape& shape = tensor.view.shape;
  const uint64_t elements = byte_size(tensor.view.dtype, shape) / element_size(tensor.view.dtype);
  count = std::min<uint64_t>(elements, kMaxCount);
  spacing = count > 1 ? (elements - 1) / (count - 1) : 1;
  if (!tensor.on_device() || tensor.dense() || count <= 1) return;
  // Along a diagonal.
  count = std::min<uint64_t>(*std::ranges::max_element(shape), kMaxCount);
  spacing = 0;
  for (size_t d = 0; d < shape.size(); ++d) spacing += (shape[d] - 1) / (count - 1) * tensor.strides[d];
}

uint64_t sample(const LiveTensor& tensor) {
  const SamplePoints points(tensor);
  const size_t size = element_size(tensor.view.dtype);
  if (tensor.dense()) {
    for (uint64_t i = 0; i < points.count; ++i) __builtin_prefetch(tensor.address(i * points.spacing));
  }
  alignas(16) std::array<std::byte, SamplePoints::kMaxBytes> values{};
  for (uint64_t i = 0; i < points.count; ++i) tensor.read(i * points.spacing, 1, &values[i * size]);
  return XXH3_64bits(values.data(), points.count * size);
}

uint64_t digest_term(uint64_t content_checksum, uint32_t tile) {
  return XXH3_64bits_withSeed(&content_checksum, sizeof content_checksum, tile);
}

}  // namespace tidemill::snapshot

#include "snapshot/fetch_strided.h"

#include <algorithm>
#include <numeric>

#include "codec/batch/transfer.h"

namespace tidemill::snapshot {
namespace {

// Dimensions that follow one another in memory, taken as one. In elements.
struct Axis {
  uint64_t count;
  uint64_t stride;
};

}  // namespace

LiveTensor fetch_strided(const LiveTensor& tensor, device::Stream& stream) {
  const Shape& shape = tensor.view.shape;
  std::vector<size_t> order(shape.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](size_t dim) { return tensor.strides[dim]; });

  LiveTensor copy;
  copy.strides.resize(shape.size());
  // The first axis is a row of a 2-D copy, the second counts its rows, and the rest count the copies.
  std::vector<Axis> axes{{1, 1}};
  uint64_t elements = 1;
  for (const size_t dim : order) {
    const Axis axis{static_cast<uint64_t>(shape[dim]), static_cast<uint64_t>(tensor.strides[dim])};
    if (axis.count == 1 || axis.stride == 0) continue;
    copy.strides[dim] = std::exchange(elements, elements * axis.count);
    if (axis.stride == axes.back().count * axes.back().stride) {
      axes.back().count *= axis.count;
    } else {
      axes.push_back(axis);
    }
  }
  if (axes.size() == 1) axes.push_back({1, 0});

  const size_t size = element_size(tensor.view.dtype);
  const auto memory = std::make_shared<Buffer>(elements * size);
  copy.view = {memory->data(), tensor.view.dtype, shape};
  copy.owner = memory;
  const size_t row_bytes = axes[0].count * size;
  const uint64_t plane = axes[0].count * axes[1].count;
  codec::drained(stream, [&] {
    for (uint64_t index = 0; index < elements / plane; ++index) {
      uint64_t from = 0;
      uint64_t rest = index;
      for (size_t i = 2; i < axes.size(); rest /= axes[i++].count)
        from += rest % axes[i].count * axes[i].stride;
      stream.download({copy.address(index * plane), tensor.address(from), row_bytes, axes[1].count, row_bytes,
                       axes[1].stride * size});
    }
  });
  stream.synchronize();
  return copy;
}

}  // namespace tidemill::snapshot

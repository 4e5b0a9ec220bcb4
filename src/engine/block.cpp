#include "engine/block.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "base/fail.h"
#include "engine/backings.h"

namespace tidemill::engine {
namespace {

template <typename T>
T* elements(const offload::Array& array, size_t offset) {
  return array.size() == 0 ? nullptr : reinterpret_cast<T*>(array.memory().data()) + offset;
}

}  // namespace

Block::Block(std::vector<Parameter> parameters, bool bfloat16, std::shared_ptr<offload::Disk> on, Tier level)
    : layout(std::move(parameters), bfloat16),
      disk(std::move(on)),
      tier(level),
      weights(make_array(layout.end * layout.element_bytes, layout.used_weights(), Tier::kWeights)),
      lower(
          make_array(bfloat16 ? layout.masters * 2 : 0, layout.used(layout.masters, 2), Tier::kLowerHalves)),
      exp_avg(make_array(layout.trainable * 4, layout.used(layout.trainable, 4), Tier::kMoments)),
      exp_avg_sq(make_array(layout.trainable * 4, layout.used(layout.trainable, 4), Tier::kMoments)) {
  for (size_t i = 0; i < layout.parameters.size(); ++i) {
    const Parameter& parameter = layout.parameters[i];
    if (parameter.stored && parameter.stored != DType::kUInt8)
      residuals_.try_emplace(i, parameter.elements());
  }
}

offload::Array Block::make_array(size_t bytes, offload::Ranges used, Tier on_disk_from) const {
  if (!disk && tier != Tier::kInMemory) fail("cannot keep state on disk without a folder for it");
  return {bytes, std::move(used), disk ? &disk->volume : nullptr, tier >= on_disk_from};
}

std::shared_ptr<snapshot::Backing> Block::bytes_of(offload::Array& array, size_t start, size_t bytes) const {
  return disk ? disk->backing(array, start, bytes, 1) : bytes_at(array.memory().data() + start);
}

snapshot::HostTensor Block::handle(DType dtype, Shape shape, std::shared_ptr<snapshot::Backing> backing) {
  snapshot::HostTensor result;
  result.view.dtype = dtype;
  result.view.shape = std::move(shape);
  result.backing = std::move(backing);
  result.region = region;
  result.owner = shared_from_this();
  return result;
}

snapshot::HostTensor Block::float32_tensor(offload::Array& array, size_t parameter) {
  const Parameter& given = layout.parameters[parameter];
  snapshot::HostTensor result = handle(DType::kFloat32, given.shape, nullptr);
  if (disk) {
    result.backing = disk->backing(array, offset(parameter) * 4, given.elements() * 4, 4);
  } else {
    result.view.data = elements<float>(array, offset(parameter));
  }
  return result;
}

snapshot::HostTensor Block::tensor(size_t parameter, Plane plane) {
  const size_t start = offset(parameter);
  const Parameter& given = layout.parameters[parameter];
  if (plane == Plane::kExpAvg || plane == Plane::kExpAvgSq) {
    if (!given.trainable) fail("a frozen parameter has no moments");
    return float32_tensor(plane == Plane::kExpAvg ? exp_avg : exp_avg_sq, parameter);
  }
  if (given.stored) return stored_tensor(parameter, plane);
  if (plane == Plane::kBytes) fail("a parameter with a master is not held as bytes");
  if (!layout.bfloat16) return float32_tensor(weights, parameter);
  const size_t bytes = layout.weight_bytes(parameter);
  return handle(DType::kFloat32, given.shape,
                disk ? halves_in(bytes_of(weights, 2 * start, bytes), bytes_of(lower, 2 * start, bytes))
                     : halves_at(elements<uint16_t>(weights, start), elements<uint16_t>(lower, start)));
}

snapshot::HostTensor Block::stored_tensor(size_t parameter, Plane plane) {
  const Parameter& given = layout.parameters[parameter];
  const size_t size = layout.weight_bytes(parameter);
  const auto bytes = bytes_of(weights, offset(parameter) * layout.element_bytes, size);
  const auto residual = residuals_.find(parameter);
  if (plane == Plane::kBytes) {
    return handle(DType::kUInt8, {static_cast<int64_t>(size)},
                  residual == residuals_.end() ? bytes : as_published(bytes, residual->second));
  }
  if (residual == residuals_.end()) fail("a parameter that is held as bytes has no float32 values");
  return handle(DType::kFloat32, given.shape, as_float32(bytes, *given.stored, residual->second));
}

bool Block::is_exact(size_t parameter) const {
  const auto residual = residuals_.find(parameter);
  return residual == residuals_.end() || residual->second.empty();
}

// A share is whole huge pages in the narrowest planes, and so in all of them.
Shares Block::shares(size_t threads) const {
  return {ceil_div(layout.trainable, kItemElements), threads,
          kHugePageBytes / (kItemElements * layout.element_bytes)};
}

void Block::place(ConstBytes plane, size_t bytes_each, size_t threads) const {
  if (plane.empty()) return;
  on_own_threads(shares(threads), [&](size_t begin, size_t end) {
    populate(plane.first(std::min(end * kItemElements, layout.trainable) * bytes_each)
                 .subspan(begin * kItemElements * bytes_each));
  });
}

void Block::place_weights_and_gradient(ConstBytes gradient, size_t threads) const {
  for (const ConstBytes plane : {ConstBytes(weights.memory()), ConstBytes(lower.memory()), gradient}) {
    place(plane, layout.element_bytes, threads);
  }
}

void Block::place_moments(size_t threads) {
  if (std::exchange(moments_placed_, true)) return;
  place(exp_avg.memory(), sizeof(float), threads);
  place(exp_avg_sq.memory(), sizeof(float), threads);
}

double Block::sum_of_squares(ConstBytes gradient, size_t threads) const {
  std::vector<double> sums(ceil_div(layout.trainable, kItemElements));
  parallel_for(shares(threads), [&](size_t item, size_t) {
    const size_t begin = item * kItemElements;
    sums[item] = engine::sum_of_squares(gradient.data() + begin * layout.element_bytes, layout.bfloat16,
                                        std::min(kItemElements, layout.trainable - begin));
  });
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

void Block::make_writable() {
  weights.make_writable(gradient_bytes());
  lower.make_writable(gradient_bytes());
  exp_avg.make_writable(exp_avg.size());
  exp_avg_sq.make_writable(exp_avg_sq.size());
}

void Block::update_slice(const AdamWStep& step, size_t first, const AdamWSlice& slice) const {
  const size_t decayed = std::clamp(layout.decayed, first, first + slice.count) - first;
  AdamWSlice part = slice;
  part.count = decayed;
  adamw(step, part);
  AdamWStep without_decay = step;
  without_decay.weight_scale = 1;
  const size_t bytes = decayed * layout.element_bytes;
  adamw(without_decay, {static_cast<std::byte*>(slice.weight) + bytes,
                        slice.lower == nullptr ? nullptr : slice.lower + decayed,
                        static_cast<const std::byte*>(slice.gradient) + bytes, slice.exp_avg + decayed,
                        slice.exp_avg_sq + decayed, slice.count - decayed});
}

void Block::update(const AdamWStep& step, ConstBytes gradient, size_t threads) {
  place_moments(threads);
  parallel_for(shares(threads), [&](size_t item, size_t) {
    const size_t begin = item * kItemElements;
    const size_t byte = begin * layout.element_bytes;
    update_slice(step, begin,
                 {weights.memory().data() + byte, elements<uint16_t>(lower, begin), gradient.data() + byte,
                  elements<float>(exp_avg, begin), elements<float>(exp_avg_sq, begin),
                  std::min(kItemElements, layout.trainable - begin)});
  });
}

}  // namespace tidemill::engine

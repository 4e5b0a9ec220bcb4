#include "engine/block.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "base/dtype.h"
#include "base/fail.h"
#include "engine/backings.h"

namespace tidemill::engine {
namespace {

constexpr size_t kItemElements = 1 << 18;
constexpr size_t kStoredAlignment = 256;

enum Group : uint8_t { kDecayed, kNotDecayed, kFrozen, kStored };

Group group_of(const Parameter& parameter) {
  if (!parameter.trainable) return parameter.stored ? kStored : kFrozen;
  return parameter.shape.size() >= 2 ? kDecayed : kNotDecayed;
}

template <typename T>
T* elements(const Buffer& buffer, size_t offset) {
  return buffer.size() == 0 ? nullptr : reinterpret_cast<T*>(buffer.data()) + offset;
}

}  // namespace

Buffer unshared_buffer(size_t bytes) {
  Buffer buffer(bytes);
  buffer.keep_from_children();
  return buffer;
}

Block::Block(std::vector<Parameter> parameters, bool bfloat16)
    : parameters_(std::move(parameters)), bfloat16_(bfloat16), offsets_(parameters_.size()) {
  for (size_t i = 0; i < parameters_.size(); ++i) {
    const auto& [shape, trainable, stored] = parameters_[i];
    if (!stored) continue;
    if (trainable) fail("only a frozen parameter can be held as it was published");
    if (stored == DType::kBFloat16 || stored == DType::kFloat16) {
      residuals_.try_emplace(i, byte_size(DType::kUInt8, shape));
    } else if (stored != DType::kUInt8) {
      fail("cannot hold a parameter as {}: expected bfloat16, float16 or uint8", dtype_name(*stored));
    }
  }
  size_t total = 0;
  const auto lay_out = [&](Group group) {
    for (size_t i = 0; i < parameters_.size(); ++i) {
      if (group_of(parameters_[i]) != group) continue;
      offsets_[i] = total;
      const size_t size = byte_size(parameters_[i].stored.value_or(DType::kUInt8), parameters_[i].shape);
      total += group == kStored ? round_up(size, kStoredAlignment) / element_bytes()
                                : round_up(size, kElementAlignment);
    }
    return total;
  };
  decayed_ = lay_out(kDecayed);
  trainable_ = lay_out(kNotDecayed);
  const size_t masters = lay_out(kFrozen);
  if (bfloat16_) lower_ = unshared_buffer(masters * element_bytes());
  weights_ = unshared_buffer(lay_out(kStored) * element_bytes());
  exp_avg_ = unshared_buffer(trainable_ * sizeof(float));
  exp_avg_sq_ = unshared_buffer(trainable_ * sizeof(float));
}

snapshot::HostTensor Block::tensor(size_t parameter, Plane plane) {
  const size_t start = offset(parameter);
  if (parameters_[parameter].stored) return stored_tensor(parameter, plane);
  if (plane == Plane::kBytes) fail("a parameter with a master is not held as bytes");
  snapshot::HostTensor result{
      {nullptr, DType::kFloat32, parameters_[parameter].shape}, nullptr, region, shared_from_this()};
  if (plane == Plane::kMaster && bfloat16_) {
    result.backing = halves_at(elements<uint16_t>(weights_, start), elements<uint16_t>(lower_, start));
  } else if (plane == Plane::kMaster) {
    result.view.data = elements<float>(weights_, start);
  } else {
    if (!parameters_[parameter].trainable) fail("a frozen parameter has no moments");
    result.view.data = elements<float>(plane == Plane::kExpAvg ? exp_avg_ : exp_avg_sq_, start);
  }
  return result;
}

snapshot::HostTensor Block::stored_tensor(size_t parameter, Plane plane) {
  const Shape& shape = parameters_[parameter].shape;
  const DType dtype = parameters_[parameter].stored.value_or(DType::kUInt8);
  auto bytes = bytes_at(weights_.data() + offset(parameter) * element_bytes());
  const auto residual = residuals_.find(parameter);
  if (plane == Plane::kBytes) {
    if (residual != residuals_.end()) bytes = as_published(bytes, residual->second);
    const auto size = static_cast<int64_t>(byte_size(dtype, shape));
    return {{nullptr, DType::kUInt8, {size}}, bytes, region, shared_from_this()};
  }
  if (plane != Plane::kMaster) fail("a frozen parameter has no moments");
  if (residual == residuals_.end()) fail("a parameter that is held as bytes has no float32 values");
  return {{nullptr, DType::kFloat32, shape},
          as_float32(bytes, dtype, residual->second),
          region,
          shared_from_this()};
}

bool Block::is_exact(size_t parameter) const {
  const auto residual = residuals_.find(parameter);
  return residual == residuals_.end() || residual->second.empty();
}

// A share is whole huge pages in the narrowest planes, and so in all of them.
Shares Block::shares(size_t threads) const {
  return {ceil_div(trainable_, kItemElements), threads, kHugePageBytes / (kItemElements * element_bytes())};
}

void Block::place(ConstBytes plane, size_t bytes_each, size_t threads) const {
  on_own_threads(shares(threads), [&](size_t begin, size_t end) {
    populate(plane.first(std::min(end * kItemElements, trainable_) * bytes_each)
                 .subspan(begin * kItemElements * bytes_each));
  });
}

void Block::place_weights_and_gradient(ConstBytes gradient, size_t threads) const {
  place(weights_.bytes(), element_bytes(), threads);
  if (bfloat16_) place(lower_.bytes(), element_bytes(), threads);
  place(gradient, element_bytes(), threads);
}

void Block::place_moments(size_t threads) {
  if (std::exchange(moments_placed_, true)) return;
  place(exp_avg_.bytes(), sizeof(float), threads);
  place(exp_avg_sq_.bytes(), sizeof(float), threads);
}

double Block::sum_of_squares(ConstBytes gradient, size_t threads) const {
  std::vector<double> sums(ceil_div(trainable_, kItemElements));
  parallel_for(shares(threads), [&](size_t item, size_t) {
    const size_t begin = item * kItemElements;
    sums[item] = engine::sum_of_squares(gradient.data() + begin * element_bytes(), bfloat16_,
                                        std::min(kItemElements, trainable_ - begin));
  });
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

AdamWSlice Block::slice(ConstBytes gradient, size_t begin, size_t end) const {
  return {weights_.data() + begin * element_bytes(), elements<uint16_t>(lower_, begin),
          gradient.data() + begin * element_bytes(), elements<float>(exp_avg_, begin),
          elements<float>(exp_avg_sq_, begin),       end - begin};
}

void Block::update(const AdamWStep& step, ConstBytes gradient, size_t threads) {
  AdamWStep without_decay = step;
  without_decay.weight_scale = 1;
  place_moments(threads);
  parallel_for(shares(threads), [&](size_t item, size_t) {
    const size_t begin = item * kItemElements;
    const size_t end = std::min(begin + kItemElements, trainable_);
    const size_t middle = std::clamp(decayed_, begin, end);
    adamw(step, slice(gradient, begin, middle));
    adamw(without_decay, slice(gradient, middle, end));
  });
}

}  // namespace tidemill::engine

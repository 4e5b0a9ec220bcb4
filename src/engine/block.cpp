#include "engine/block.h"

#include <algorithm>
#include <numeric>

#include "base/dtype.h"
#include "base/fail.h"
#include "base/parallel.h"

namespace tidemill::engine {
namespace {

constexpr size_t kItemElements = 1 << 18;

enum Group : uint8_t { kDecayed, kNotDecayed, kFrozen };

Group group_of(const Parameter& parameter) {
  if (!parameter.trainable) return kFrozen;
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
  size_t total = 0;
  const auto place = [&](Group group) {
    for (size_t i = 0; i < parameters_.size(); ++i) {
      if (group_of(parameters_[i]) != group) continue;
      offsets_[i] = total;
      total += round_up(byte_size(DType::kUInt8, parameters_[i].shape), kElementAlignment);
    }
    return total;
  };
  decayed_ = place(kDecayed);
  trainable_ = place(kNotDecayed);
  weights_ = unshared_buffer(place(kFrozen) * element_bytes());
  if (bfloat16_) lower_ = unshared_buffer(weights_.size());
  exp_avg_ = unshared_buffer(trainable_ * sizeof(float));
  exp_avg_sq_ = unshared_buffer(trainable_ * sizeof(float));
}

snapshot::HostTensor Block::tensor(size_t parameter, Plane plane) {
  const size_t start = offset(parameter);
  snapshot::HostTensor result{
      {nullptr, DType::kFloat32, parameters_[parameter].shape}, nullptr, region, shared_from_this()};
  if (plane == Plane::kMaster) {
    result.view.data = weights_.data() + start * element_bytes();
    result.lower = elements<uint16_t>(lower_, start);
  } else {
    if (!parameters_[parameter].trainable) fail("a frozen parameter has no moments");
    result.view.data = elements<float>(plane == Plane::kExpAvg ? exp_avg_ : exp_avg_sq_, start);
  }
  return result;
}

double Block::sum_of_squares(ConstBytes gradient, size_t threads) const {
  std::vector<double> sums(ceil_div(trainable_, kItemElements));
  parallel_for(sums.size(), threads, [&](size_t item, size_t) {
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
  parallel_for(ceil_div(trainable_, kItemElements), threads, [&](size_t item, size_t) {
    const size_t begin = item * kItemElements;
    const size_t end = std::min(begin + kItemElements, trainable_);
    const size_t middle = std::clamp(decayed_, begin, end);
    adamw(step, slice(gradient, begin, middle));
    adamw(without_decay, slice(gradient, middle, end));
  });
}

}  // namespace tidemill::engine

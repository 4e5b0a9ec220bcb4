#include "engine/block.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "base/dtype.h"
#include "base/fail.h"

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
  const auto lay_out = [&](Group group) {
    for (size_t i = 0; i < parameters_.size(); ++i) {
      if (group_of(parameters_[i]) != group) continue;
      offsets_[i] = total;
      total += round_up(byte_size(DType::kUInt8, parameters_[i].shape), kElementAlignment);
    }
    return total;
  };
  decayed_ = lay_out(kDecayed);
  trainable_ = lay_out(kNotDecayed);
  weights_ = unshared_buffer(lay_out(kFrozen) * element_bytes());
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

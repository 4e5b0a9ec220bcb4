#include "engine/layout.h"

#include <utility>

#include "base/buffer.h"
#include "base/dtype.h"
#include "base/fail.h"
#include "engine/adamw.h"

namespace tidemill::engine {
namespace {

constexpr size_t kStoredAlignment = 256;

enum Group : uint8_t { kDecayed, kNotDecayed, kFrozen, kStored };

Group group_of(const Parameter& parameter) {
  if (!parameter.trainable) return parameter.stored ? kStored : kFrozen;
  return parameter.shape.size() >= 2 ? kDecayed : kNotDecayed;
}

}  // namespace

size_t Parameter::elements() const {
  return byte_size(DType::kUInt8, shape);
}

Layout::Layout(std::vector<Parameter> given, bool is_bfloat16)
    : parameters(std::move(given)),
      bfloat16(is_bfloat16),
      element_bytes(bfloat16 ? 2 : 4),
      offsets(parameters.size()) {
  for (const Parameter& parameter : parameters) {
    const std::optional<DType> stored = parameter.stored;
    if (!stored) continue;
    if (parameter.trainable) fail("only a frozen parameter can be held as it was published");
    if (stored != DType::kBFloat16 && stored != DType::kFloat16 && stored != DType::kUInt8) {
      fail("cannot hold a parameter as {}: expected bfloat16, float16 or uint8", dtype_name(*stored));
    }
  }
  const auto lay_out = [&](Group group) {
    const size_t alignment = group == kStored ? kStoredAlignment : kElementAlignment * element_bytes;
    for (size_t i = 0; i < parameters.size(); ++i) {
      if (group_of(parameters[i]) != group) continue;
      offsets[i] = end;
      end += round_up(weight_bytes(i), alignment) / element_bytes;
    }
    return end;
  };
  decayed = lay_out(kDecayed);
  trainable = lay_out(kNotDecayed);
  masters = lay_out(kFrozen);
  lay_out(kStored);
}

size_t Layout::weight_bytes(size_t parameter) const {
  const Parameter& given = parameters[parameter];
  return given.elements() * (given.stored ? element_size(*given.stored) : element_bytes);
}

offload::Ranges Layout::used_weights() const {
  offload::Ranges ranges;
  for (size_t i = 0; i < parameters.size(); ++i) {
    ranges.add(offsets[i] * element_bytes, offsets[i] * element_bytes + weight_bytes(i));
  }
  return ranges;
}

offload::Ranges Layout::used(size_t limit, size_t bytes_each) const {
  offload::Ranges ranges;
  for (size_t i = 0; i < parameters.size(); ++i) {
    if (offsets[i] < limit)
      ranges.add(offsets[i] * bytes_each, (offsets[i] + parameters[i].elements()) * bytes_each);
  }
  return ranges;
}

}  // namespace tidemill::engine

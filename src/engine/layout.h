// Where each parameter of a block lies in its flat arrays. Tensors that decay come first, then the other
// trainable ones, then the frozen ones that have a float32 master, and last those held as they were
// published. So moments and gradients cover a prefix, and lower halves a longer one. A plain value.
#pragma once

#include <optional>
#include <vector>

#include "offload/ranges.h"
#include "tidemill/tensor.h"

namespace tidemill::engine {

struct Parameter {
  Shape shape;
  bool trainable = true;
  // For a frozen one that is held as it was published, with no master: kBFloat16, kFloat16 or kUInt8.
  std::optional<DType> stored = {};

  size_t elements() const;
};

// Offsets and ends count elements of the compute dtype.
struct Layout {
  Layout(std::vector<Parameter> given, bool is_bfloat16);

  // What a parameter takes in the weights, without padding.
  size_t weight_bytes(size_t parameter) const;
  // The bytes that are not padding: in the weights, and in an array of that width that stops at `limit`.
  offload::Ranges used_weights() const;
  offload::Ranges used(size_t limit, size_t bytes_each) const;

  std::vector<Parameter> parameters;
  bool bfloat16;
  size_t element_bytes;
  std::vector<size_t> offsets;
  size_t decayed = 0;
  size_t trainable = 0;
  size_t masters = 0;
  size_t end = 0;
};

}  // namespace tidemill::engine

// Rectangular parts of a tensor: the shards that ranks save and ask for.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>

#include "tidemill/tensor.h"

namespace tidemill::store {

struct Box {
  Shape offset;
  Shape shape;

  static Box whole(const Shape& shape) { return {Shape(shape.size(), 0), shape}; }

  bool operator==(const Box&) const = default;
  bool empty() const;
  bool within(const Shape& global_shape) const;
};

// Empty if the two share no element. They have the same number of dimensions.
std::optional<Box> intersection(const Box& a, const Box& b);

// Whether the parts hold each element of `whole` exactly once and nothing else, in linear time.
bool covers_exactly(const Box& whole, std::span<const Box> parts);

// Maps row-major element numbers in one box to those in another of the same tensor.
class BoxMapping {
 public:
  BoxMapping(Box from, Box to);

  // Calls visit(from, to, count) for each run of the elements [start, start + count) that lies in both.
  void for_each_run(uint64_t start, uint64_t count,
                    const std::function<void(uint64_t from, uint64_t to, uint64_t count)>& visit) const;

 private:
  Box from_;
  Box to_;
};

}  // namespace tidemill::store

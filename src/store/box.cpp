#include "store/box.h"

#include <xxhash.h>

#include <algorithm>

namespace tidemill::store {
namespace {

constexpr uint64_t kPrime = (uint64_t{1} << 61) - 1;

// Gives each slice of each dimension a pseudo-random weight, and each element the product of its slices'.
// A box's total weight then factors into one difference of running sums a dimension, and `mark` is that sum.
// Two collections of elements weigh the same only if they are equal, bar a chance of about 2^-55.
uint64_t weight(const Box& box) {
  unsigned __int128 product = 1;
  for (size_t d = 0; d < box.shape.size(); ++d) {
    const auto mark = [d](int64_t at) { return XXH3_64bits_withSeed(&at, sizeof at, d) % kPrime; };
    product = product * (kPrime + mark(box.offset[d] + box.shape[d]) - mark(box.offset[d])) % kPrime;
  }
  return static_cast<uint64_t>(product);
}

}  // namespace

bool Box::empty() const {
  return std::find(shape.begin(), shape.end(), 0) != shape.end();
}

bool Box::within(const Shape& global_shape) const {
  if (offset.size() != global_shape.size() || shape.size() != global_shape.size()) return false;
  for (size_t d = 0; d < shape.size(); ++d) {
    if (offset[d] < 0 || shape[d] < 0 || shape[d] > global_shape[d] - offset[d]) return false;
  }
  return true;
}

std::optional<Box> intersection(const Box& a, const Box& b) {
  Box common = a;
  for (size_t d = 0; d < a.shape.size(); ++d) {
    common.offset[d] = std::max(a.offset[d], b.offset[d]);
    common.shape[d] = std::min(a.offset[d] + a.shape[d], b.offset[d] + b.shape[d]) - common.offset[d];
    if (common.shape[d] <= 0) return std::nullopt;
  }
  return common;
}

bool covers_exactly(const Box& whole, std::span<const Box> parts) {
  uint64_t sum = 0;
  for (const Box& part : parts) sum = (sum + weight(part)) % kPrime;
  return sum == weight(whole);
}

BoxMapping::BoxMapping(Box from, Box to) : from_(std::move(from)), to_(std::move(to)) {
  if (from_.shape.empty()) from_ = to_ = Box::whole({1});
  // A last dimension on which the boxes agree joins the one before it, which makes the runs longer.
  while (from_.shape.size() > 1 && from_.shape.back() == to_.shape.back() &&
         from_.offset.back() == to_.offset.back()) {
    for (Box* box : {&from_, &to_}) {
      const int64_t extent = box->shape.back();
      box->shape.pop_back();
      box->offset.pop_back();
      box->shape.back() *= extent;
      box->offset.back() *= extent;
    }
  }
}

void BoxMapping::for_each_run(uint64_t start, uint64_t count,
                              const std::function<void(uint64_t, uint64_t, uint64_t)>& visit) const {
  const int64_t width = from_.shape.back();
  const int64_t shift = from_.offset.back() - to_.offset.back();
  const auto begin = static_cast<int64_t>(start);
  const auto end = static_cast<int64_t>(start + count);
  for (int64_t row = begin / width; row * width < end; ++row) {
    const int64_t first = std::max({begin - row * width, -shift, int64_t{0}});
    const int64_t last = std::min({end - row * width, to_.shape.back() - shift, width});
    bool inside = first < last;
    int64_t target = first + shift;
    int64_t stride = to_.shape.back();
    int64_t rest = row;
    for (size_t d = from_.shape.size() - 1; inside && d-- > 0;) {
      const int64_t at = rest % from_.shape[d] + from_.offset[d] - to_.offset[d];
      rest /= from_.shape[d];
      inside = at >= 0 && at < to_.shape[d];
      target += at * stride;
      stride *= to_.shape[d];
    }
    if (inside) visit(row * width + first, target, last - first);
  }
}

}  // namespace tidemill::store

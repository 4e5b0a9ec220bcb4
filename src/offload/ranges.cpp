#include "offload/ranges.h"

#include <algorithm>

namespace tidemill::offload {

std::map<uint64_t, uint64_t>::const_iterator Ranges::first_ending_after(uint64_t position) const {
  const auto next = ends_.upper_bound(position);
  return next != ends_.begin() && std::prev(next)->second > position ? std::prev(next) : next;
}

void Ranges::add(uint64_t begin, uint64_t end) {
  if (begin < end) ends_[begin] = end;
}

void Ranges::remove(uint64_t begin, uint64_t end) {
  for (auto range = first_ending_after(begin); range != ends_.end() && range->first < end;) {
    const auto [first, last] = *range;
    range = ends_.erase(range);
    add(first, begin);
    add(end, last);
  }
}

Ranges Ranges::slice(uint64_t begin, uint64_t end) const {
  Ranges part;
  for (auto range = first_ending_after(begin); range != ends_.end() && range->first < end; ++range) {
    part.add(std::max(range->first, begin) - begin, std::min(range->second, end) - begin);
  }
  return part;
}

Ranges Ranges::without(const Ranges& other) const {
  Ranges rest = *this;
  for (const auto& [begin, end] : other) rest.remove(begin, end);
  return rest;
}

}  // namespace tidemill::offload

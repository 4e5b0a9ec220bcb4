// A set of byte positions, as ranges that do not overlap. A plain value.
#pragma once

#include <cstdint>
#include <map>

namespace tidemill::offload {

class Ranges {
 public:
  // The range must not overlap one that is there.
  void add(uint64_t begin, uint64_t end);
  void remove(uint64_t begin, uint64_t end);
  // The part between the two positions, counted from the first.
  Ranges slice(uint64_t begin, uint64_t end) const;
  Ranges without(const Ranges& other) const;

  bool empty() const { return ends_.empty(); }
  // Pairs of a beginning and an end, in order.
  auto begin() const { return ends_.begin(); }
  auto end() const { return ends_.end(); }

 private:
  std::map<uint64_t, uint64_t>::const_iterator first_ending_after(uint64_t position) const;

  std::map<uint64_t, uint64_t> ends_;
};

}  // namespace tidemill::offload

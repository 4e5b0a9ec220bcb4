// The named figures behind gpu_sim.counts(). Guarded by the machine's lock.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <string>

namespace gpu_sim {

class Counters {
 public:
  void add(const std::string& name, int64_t amount = 1) { totals_[name] += amount; }

  void keep_largest(const std::string& name, int64_t value) {
    totals_[name] = std::max(totals_[name], value);
  }

  // A level says how things stand, so it outlasts reset(). Its highest value is kept as peak_NAME.
  void move_level(const std::string& name, int64_t change) {
    keep_largest("peak_" + name, levels_[name] += change);
  }

  void reset() {
    totals_.clear();
    for (const auto& [name, level] : levels_) totals_["peak_" + name] = level;
  }

  // A line of "name value" for each figure that is not zero.
  std::string report() const {
    std::string lines;
    for (const auto* figures : {&totals_, &levels_}) {
      for (const auto& [name, value] : *figures) {
        if (value != 0) lines.append(name).append(" ").append(std::to_string(value)).append("\n");
      }
    }
    return lines;
  }

 private:
  std::map<std::string, int64_t> totals_;
  std::map<std::string, int64_t> levels_;
};

}  // namespace gpu_sim

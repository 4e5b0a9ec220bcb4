// Which of a folder's checkpoints stay. A policy is asked about each step, newest commit first, and knows
// nothing of storage. Policies are values that any thread may call.
#pragma once

#include <cstdint>
#include <functional>
#include <unordered_map>
#include <unordered_set>
#include <vector>

namespace tidemill::store {

enum class Keep {
  kNo,
  // It stays without its optimizer's state.
  kWeights,
  kYes,
  // It stays, and takes one of a limited number of places if it proves to be good.
  kCounted,
};

enum class Best { kLowest, kHighest };

struct Census {
  std::unordered_map<int64_t, size_t> copies;  // How many checkpoints each step has.
  std::unordered_set<int64_t> kept;  // The good ones that stay, among those newer than the one asked about.
  std::unordered_set<int64_t> thinned;  // Likewise, those that stay as weights alone.
  // The steps that have a metric, the best first. It costs a look at every checkpoint.
  std::function<const std::vector<int64_t>&(Best)> ranking;
};

using Retention = std::function<Keep(int64_t step, const Census& census)>;

Retention keep_all();

// The newest `count`, or all for 0. `best` lists the steps that were named best, in order. The last of them
// that is stored takes one of the places, but never the newest checkpoint's.
Retention keep_newest(size_t count, std::vector<int64_t> best = {});

// Each step that is a multiple of `interval`, or none for 0.
Retention keep_every(int64_t interval);

// The `count` whose metrics are best.
Retention keep_best(size_t count, Best best);

// The weights of the newest `count` that no other policy keeps whole.
Retention keep_weights(size_t count);

Retention either(Retention first, Retention second);

}  // namespace tidemill::store

#include "store/retention.h"

#include <algorithm>

namespace tidemill::store {

Retention keep_all() {
  return [](int64_t, const Census&) { return Keep::kYes; };
}

Retention keep_newest(size_t count, std::vector<int64_t> best) {
  if (count == 0) return keep_all();
  return [count, best = std::move(best)](int64_t step, const Census& census) {
    const auto stored =
        std::find_if(best.rbegin(), best.rend(), [&](int64_t each) { return census.copies.contains(each); });
    const bool best_is_to_come = stored != best.rend() && !census.kept.contains(*stored);
    if (census.kept.empty() || (best_is_to_come && step == *stored)) return Keep::kCounted;
    return census.kept.size() + (best_is_to_come ? 1 : 0) < count ? Keep::kCounted : Keep::kNo;
  };
}

Retention keep_every(int64_t interval) {
  return [interval](int64_t step, const Census&) {
    return interval > 0 && step % interval == 0 ? Keep::kYes : Keep::kNo;
  };
}

Retention keep_best(size_t count, Best best) {
  return [count, best](int64_t step, const Census& census) {
    if (count == 0) return Keep::kNo;
    const std::vector<int64_t>& ranking = census.ranking(best);
    const auto end = ranking.begin() + std::min(count, ranking.size());
    return std::find(ranking.begin(), end, step) != end ? Keep::kYes : Keep::kNo;
  };
}

Retention keep_weights(size_t count) {
  return [count](int64_t, const Census& census) {
    return census.thinned.size() < count ? Keep::kWeights : Keep::kNo;
  };
}

Retention either(Retention first, Retention second) {
  return [first = std::move(first), second = std::move(second)](int64_t step, const Census& census) {
    return std::max(first(step, census), second(step, census));
  };
}

}  // namespace tidemill::store

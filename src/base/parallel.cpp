#include "base/parallel.h"

#include <algorithm>
#include <atomic>
#include <exception>
#include <span>
#include <vector>

#include "base/thread_pool.h"

namespace tidemill {
namespace {

// The items of a range that no worker has taken, on a cache line of their own.
struct alignas(64) Remaining {
  std::atomic<size_t> next = 0;
  size_t end = 0;
};

size_t workers_for(size_t count, size_t threads) {
  return std::max<size_t>(std::min(threads, count), 1);
}

// Each worker starts at the range with its number, and goes round all of them.
void drain(std::span<Remaining> ranges, size_t workers, const std::function<void(size_t, size_t)>& body) {
  std::atomic<bool> failed = false;
  std::exception_ptr error;
  run_with_helpers(workers - 1, LateHelper::kLeftOut, [&](size_t worker) {
    try {
      for (size_t turn = 0; turn < ranges.size(); ++turn) {
        Remaining& range = ranges[(worker + turn) % ranges.size()];
        for (size_t item = range.next++; item < range.end && !failed; item = range.next++) body(item, worker);
      }
    } catch (...) {
      if (!failed.exchange(true)) error = std::current_exception();
    }
  });
  if (error) std::rethrow_exception(error);
}

}  // namespace

void parallel_for(size_t count, size_t threads, const std::function<void(size_t, size_t)>& body) {
  Remaining all{.end = count};
  drain({&all, 1}, workers_for(count, threads), body);
}

Shares::Shares(size_t count, size_t threads, size_t granule)
    : count_(count),
      workers_(workers_for(count, threads)),
      granule_(count >= workers_ * granule ? granule : 1) {}

size_t Shares::begin(size_t worker) const {
  return worker == workers_ ? count_ : count_ * worker / workers_ / granule_ * granule_;
}

void parallel_for(const Shares& shares, const std::function<void(size_t, size_t)>& body) {
  std::vector<Remaining> ranges(shares.workers());
  for (size_t worker = 0; worker < ranges.size(); ++worker) {
    ranges[worker].next = shares.begin(worker);
    ranges[worker].end = shares.end(worker);
  }
  drain(ranges, shares.workers(), body);
}

void on_own_threads(const Shares& shares, const std::function<void(size_t, size_t)>& body) {
  run_with_helpers(shares.workers() - 1, LateHelper::kAwaited,
                   [&](size_t worker) { body(shares.begin(worker), shares.end(worker)); });
}

}  // namespace tidemill

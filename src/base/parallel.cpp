#include "base/parallel.h"

#include <algorithm>
#include <atomic>
#include <exception>

#include "base/thread_pool.h"

namespace tidemill {

void parallel_for(size_t count, size_t threads, const std::function<void(size_t, size_t)>& body) {
  std::atomic<size_t> next = 0;
  std::atomic<bool> failed = false;
  std::exception_ptr error;
  const size_t workers = std::max<size_t>(std::min(threads, count), 1);
  run_with_helpers(workers - 1, [&](size_t worker) {
    try {
      for (size_t item = next++; item < count && !failed; item = next++) body(item, worker);
    } catch (...) {
      if (!failed.exchange(true)) error = std::current_exception();
    }
  });
  if (error) std::rethrow_exception(error);
}

}  // namespace tidemill

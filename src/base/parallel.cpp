#include "base/parallel.h"

#include <algorithm>
#include <atomic>
#include <exception>
#include <system_error>
#include <thread>
#include <vector>

namespace tidemill {

void parallel_for(size_t count, size_t threads, const std::function<void(size_t, size_t)>& body) {
  std::atomic<size_t> next = 0;
  std::atomic<bool> failed = false;
  std::exception_ptr error;
  const auto work = [&](size_t worker) {
    try {
      for (size_t item = next++; item < count && !failed; item = next++) body(item, worker);
    } catch (...) {
      if (!failed.exchange(true)) error = std::current_exception();
    }
  };
  {
    std::vector<std::jthread> helpers;
    for (size_t worker = 1; worker < std::min(threads, count); ++worker) {
      try {
        helpers.emplace_back(work, worker);
      } catch (const std::system_error&) {
        break;  // The system has no more threads to give; those running share the items.
      }
    }
    work(0);
  }
  if (error) std::rethrow_exception(error);
}

}  // namespace tidemill

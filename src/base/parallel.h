// Runs a loop on several threads. Any thread may call, also from inside another loop or in a forked child.
// The threads come from base/thread_pool.h, and waking them costs microseconds, so callers hand out work of
// about a megabyte an item.
#pragma once

#include <cstddef>
#include <functional>

namespace tidemill {

// Calls body(item, worker) for each item below `count`, handing items out in order. `worker` is below
// `threads` and names the calling thread, for per-thread scratch; the caller is worker 0. After an exception
// no new item starts, and the first one is rethrown.
//
// A body may block: `threads` items run at once, whatever the cores and other callers. Fewer do only when the
// system has no more threads, so a body may wait for an earlier item, but not for a later one.
void parallel_for(size_t count, size_t threads, const std::function<void(size_t item, size_t worker)>& body);

// Divides a loop's items into one contiguous share for each worker, for loops that return to the same memory.
// A page lives on the socket of the thread that first touched it, and is slower to reach from another. Loops
// with equal Shares that are called from one thread give each share to the same thread.
class Shares {
 public:
  // Shares begin at multiples of `granule` items, if there is a granule for every thread.
  Shares(size_t count, size_t threads, size_t granule);

  size_t workers() const { return workers_; }
  size_t begin(size_t worker) const;
  size_t end(size_t worker) const { return begin(worker + 1); }

 private:
  size_t count_;
  size_t workers_;
  size_t granule_;
};

// Each worker goes through its own share in order, and then takes what is left of the others, so a thread
// that is late or descheduled holds up one item at most. A body must not wait for another item.
void parallel_for(const Shares& shares, const std::function<void(size_t item, size_t worker)>& body);

// Calls body(begin, end) for each share on that share's own thread, however late it is: for touching memory
// first. A share is left out if the system has no thread for it. The body must not throw.
void on_own_threads(const Shares& shares, const std::function<void(size_t begin, size_t end)>& body);

}  // namespace tidemill

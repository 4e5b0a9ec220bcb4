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

}  // namespace tidemill

// Runs a loop on several threads. The threads live for one call, which costs some tens of microseconds and
// leaves nothing behind to break in a forked child; callers hand out work of about a megabyte an item.
#pragma once

#include <cstddef>
#include <functional>

namespace tidemill {

// Calls body(item, worker) for each item below `count`, handing items out in order. `worker` is below
// `threads` and names the calling thread, for per-thread scratch; the caller is worker 0. After an exception
// no new item starts, and the first one is rethrown.
void parallel_for(size_t count, size_t threads, const std::function<void(size_t item, size_t worker)>& body);

}  // namespace tidemill

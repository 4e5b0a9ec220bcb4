// Threads that last from one parallel loop to the next. Any thread may call, also from inside a task.
//
// Each calling thread has a pool of its own, which grows to the most that it has asked for and ends with it.
// So a task never queues behind another caller's, and there is no shared lock for a fork to catch held.
// Idle threads sleep, with signals blocked.
//
// A task sees what a thread just started by the caller would: the caller's floating-point mode, signal mask,
// cores and priority. It must put back any other state that it leaves on a thread, such as a CUDA context.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

namespace tidemill {

// What becomes of a helper that has not begun by the time task(0) returns.
enum class LateHelper : uint8_t { kLeftOut, kAwaited };

// Runs task(0) on this thread and task(1) to task(helpers) on one thread each, and returns when none is
// running. The task must not throw, and must be able to do all the work as task(0): a helper is left out if
// the system has no thread for it. From one call to the next, a worker's number means the same thread.
void run_with_helpers(size_t helpers, LateHelper late, const std::function<void(size_t worker)>& task);

}  // namespace tidemill

// One thread that runs tasks in the order given. Thread-safe.
// A forked child inherits the object but not the thread: there it refuses work and is destroyed at once.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <functional>
#include <memory>

namespace tidemill::device {

class WorkQueue {
 public:
  // Counts the tasks pushed so far, so 0 is always done.
  using Ticket = uint64_t;

  WorkQueue();
  WorkQueue(const WorkQueue&) = delete;
  WorkQueue& operator=(const WorkQueue&) = delete;
  // Runs what is still queued.
  ~WorkQueue();

  Ticket push(std::function<void()> task);
  // Blocks until that task has run. Rethrows, once, the first exception that any task has thrown; later
  // tasks run regardless, since others may be waiting for them.
  void wait(Ticket ticket);
  void wait_for_all();
  // Like `wait`, but leaves any exception for it.
  void await(Ticket ticket);

 private:
  struct State;
  State& state();

  std::unique_ptr<State> state_;
  pid_t process_;
};

}  // namespace tidemill::device

#include "offload/io_threads.h"

#include <memory>
#include <utility>

namespace tidemill::offload {

Done IoThreads::run(std::function<void()> task) {
  // Not a packaged_task, which would keep whatever the task holds for as long as the future lives.
  const auto promise = std::make_shared<std::promise<void>>();
  Done done = promise->get_future();
  queues_[next_++ % queues_.size()].push([promise, task = std::move(task)]() mutable {
    try {
      std::exchange(task, nullptr)();
      promise->set_value();
    } catch (...) {
      promise->set_exception(std::current_exception());
    }
  });
  return done;
}

}  // namespace tidemill::offload

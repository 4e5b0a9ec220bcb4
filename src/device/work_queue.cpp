#include "device/work_queue.h"

#include <unistd.h>

#include <deque>
#include <exception>
#include <thread>
#include <utility>

#include "base/fail.h"
#include "base/mutex.h"

namespace tidemill::device {

struct WorkQueue::State {
  Mutex mutex;
  Condition pushed;
  Condition finished;
  std::deque<std::function<void()>> tasks GUARDED_BY(mutex);
  Ticket last GUARDED_BY(mutex) = 0;
  Ticket done GUARDED_BY(mutex) = 0;
  bool closing GUARDED_BY(mutex) = false;
  std::exception_ptr error GUARDED_BY(mutex);
  std::thread thread;

  void run() {
    MutexLock lock(mutex);
    while (true) {
      while (!closing && tasks.empty()) pushed.wait(mutex);
      if (tasks.empty()) return;
      auto task = std::move(tasks.front());
      tasks.pop_front();
      lock.unlock();
      std::exception_ptr thrown;
      try {
        task();
      } catch (...) {
        thrown = std::current_exception();
      }
      task = nullptr;
      lock.lock();
      if (!error) error = std::move(thrown);
      ++done;
      finished.notify_all();
    }
  }
};

WorkQueue::WorkQueue() : state_(std::make_unique<State>()), process_(getpid()) {
  state_->thread = std::thread(&State::run, state_.get());
}

WorkQueue::~WorkQueue() {
  if (getpid() != process_) {
    // The mutex may be held, and the conditions awaited, by a thread that does not exist here.
    [[maybe_unused]] const State* abandoned = state_.release();
    return;
  }
  {
    const MutexLock lock(state_->mutex);
    state_->closing = true;
  }
  state_->pushed.notify_one();
  state_->thread.join();
}

WorkQueue::State& WorkQueue::state() {
  if (getpid() != process_)
    fail("this object belongs to process {} and cannot be used after a fork", process_);
  return *state_;
}

WorkQueue::Ticket WorkQueue::push(std::function<void()> task) {
  State& queue = state();
  const MutexLock lock(queue.mutex);
  queue.tasks.push_back(std::move(task));
  queue.pushed.notify_one();
  return ++queue.last;
}

void WorkQueue::await(Ticket ticket) {
  State& queue = state();
  const MutexLock lock(queue.mutex);
  ticket = std::min(ticket, queue.last);
  while (queue.done < ticket) queue.finished.wait(queue.mutex);
}

void WorkQueue::wait(Ticket ticket) {
  await(ticket);
  const MutexLock lock(state_->mutex);
  if (state_->error) std::rethrow_exception(std::exchange(state_->error, nullptr));
}

void WorkQueue::wait_for_all() {
  wait(UINT64_MAX);
}

}  // namespace tidemill::device

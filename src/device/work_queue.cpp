#include "device/work_queue.h"

#include <unistd.h>

#include <condition_variable>
#include <deque>
#include <exception>
#include <mutex>
#include <thread>
#include <utility>

#include "base/fail.h"

namespace tidemill::device {

struct WorkQueue::State {
  std::mutex mutex;
  std::condition_variable pushed;
  std::condition_variable finished;
  std::deque<std::function<void()>> tasks;
  Ticket last = 0;
  Ticket done = 0;
  bool closing = false;
  std::exception_ptr error;
  std::thread thread;

  void run() {
    std::unique_lock lock(mutex);
    while (true) {
      pushed.wait(lock, [&] { return closing || !tasks.empty(); });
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
    const std::lock_guard lock(state_->mutex);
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
  const std::lock_guard lock(queue.mutex);
  queue.tasks.push_back(std::move(task));
  queue.pushed.notify_one();
  return ++queue.last;
}

void WorkQueue::wait(Ticket ticket) {
  State& queue = state();
  std::unique_lock lock(queue.mutex);
  ticket = std::min(ticket, queue.last);
  queue.finished.wait(lock, [&] { return queue.done >= ticket; });
  if (queue.error) std::rethrow_exception(std::exchange(queue.error, nullptr));
}

void WorkQueue::wait_for_all() {
  wait(UINT64_MAX);
}

}  // namespace tidemill::device

#include "rewrite/pace.h"

namespace tidemill::rewrite {

std::shared_ptr<void> Pace::pause() {
  const MutexLock lock(mutex_);
  ++pauses_;
  return {this, [self = shared_from_this()](void*) {
            const MutexLock lock(self->mutex_);
            --self->pauses_;
            self->changed_.notify_all();
          }};
}

void Pace::set_urgent(bool urgent) {
  const MutexLock lock(mutex_);
  urgent_ = urgent;
  changed_.notify_all();
}

void Pace::stop() {
  const MutexLock lock(mutex_);
  stopped_ = true;
  changed_.notify_all();
}

void Pace::proceed() {
  const MutexLock lock(mutex_);
  while (pauses_ > 0 && !urgent_ && !stopped_) changed_.wait(mutex_);
  throw_if_stopped();
}

void Pace::sleep(double seconds) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::duration<double>(seconds);
  const MutexLock lock(mutex_);
  while (!stopped_ && changed_.wait_until(mutex_, deadline)) {
  }
  throw_if_stopped();
}

void Pace::throw_if_stopped() const {
  if (stopped_) throw Stopped("its Checkpointer was stopped");
}

}  // namespace tidemill::rewrite

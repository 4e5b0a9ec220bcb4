#include "base/thread_pool.h"

#include <pthread.h>
#include <sched.h>
#include <sys/resource.h>
#include <unistd.h>

#include <cfenv>
#include <csignal>
#include <list>
#include <memory>
#include <system_error>
#include <thread>
#include <utility>

#include "base/mutex.h"

namespace tidemill {
namespace {

// What a new thread would inherit from the calling one, and keep. A helper that inherited something else is
// replaced, not adjusted, since raising a thread's priority takes privileges.
struct Inheritance {
  Inheritance() { sched_getaffinity(0, sizeof cores, &cores); }

  bool operator==(const Inheritance& other) const {
    return process == other.process && policy == other.policy && nice == other.nice &&
           CPU_EQUAL(&cores, &other.cores);
  }

  pid_t process = getpid();
  int policy = sched_getscheduler(0);
  int nice = getpriority(PRIO_PROCESS, 0);
  cpu_set_t cores{};
};

// A task, and the caller's modes that a helper takes on while it runs the task.
class Job {
 public:
  explicit Job(const std::function<void(size_t)>& task) : task_(task) {
    std::fegetenv(&floating_point_);
    pthread_sigmask(SIG_SETMASK, nullptr, &signals_);
  }

  void run_on_helper(size_t worker) const {
    sigset_t while_idle;
    pthread_sigmask(SIG_SETMASK, &signals_, &while_idle);
    std::fesetenv(&floating_point_);
    task_(worker);
    pthread_sigmask(SIG_SETMASK, &while_idle, nullptr);
  }

 private:
  const std::function<void(size_t)>& task_;
  std::fenv_t floating_point_{};
  sigset_t signals_{};
};

// For starting a thread with every signal blocked. Otherwise an idle helper would take a signal that the
// program has since blocked in its own threads in order to wait for it.
class SignalsBlocked {
 public:
  SignalsBlocked() {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before_);
  }
  SignalsBlocked(const SignalsBlocked&) = delete;
  SignalsBlocked& operator=(const SignalsBlocked&) = delete;
  ~SignalsBlocked() { pthread_sigmask(SIG_SETMASK, &before_, nullptr); }

 private:
  sigset_t before_{};
};

// One thread, which only the thread that made it gives work to.
class Helper {
 public:
  explicit Helper(const Inheritance& inheritance) : inheritance_(inheritance) {
    const SignalsBlocked blocked;
    thread_ = std::thread([this] { serve(); });
  }

  ~Helper() {
    {
      const MutexLock lock(mutex_);
      closing_ = true;
    }
    changed_.notify_one();
    thread_.join();
  }

  const Inheritance& inheritance() const { return inheritance_; }

  void offer(const Job& job, size_t worker) {
    {
      const MutexLock lock(mutex_);
      offered_ = &job;
      worker_ = worker;
    }
    changed_.notify_one();
  }

  // Waits for the job, unless it has yet to begin and the offer may be taken back.
  void recall(LateHelper late) {
    const MutexLock lock(mutex_);
    if (late == LateHelper::kLeftOut) offered_ = nullptr;
    while (offered_ != nullptr || running_) changed_.wait(mutex_);
  }

 private:
  void serve() {
    MutexLock lock(mutex_);
    while (true) {
      while (!closing_ && offered_ == nullptr) changed_.wait(mutex_);
      if (closing_) return;
      const Job& job = *std::exchange(offered_, nullptr);
      const size_t worker = worker_;
      running_ = true;
      lock.unlock();
      job.run_on_helper(worker);
      lock.lock();
      running_ = false;
      changed_.notify_one();
    }
  }

  const Inheritance inheritance_;
  Mutex mutex_;
  Condition changed_;
  const Job* offered_ GUARDED_BY(mutex_) = nullptr;
  size_t worker_ GUARDED_BY(mutex_) = 0;
  bool running_ GUARDED_BY(mutex_) = false;
  bool closing_ GUARDED_BY(mutex_) = false;
  std::thread thread_;
};

// A forked child has the object but not its thread, which may have held the mutex. The child leaves it alone.
struct Retire {
  void operator()(Helper* helper) const {
    if (helper->inheritance().process == getpid()) delete helper;
  }
};

using Helpers = std::list<std::unique_ptr<Helper, Retire>>;

// Null once this thread's pool has been destroyed: destructors of statics and thread-locals may still call.
Helpers* idle_helpers() {
  thread_local bool destroyed = false;
  if (destroyed) return nullptr;
  thread_local struct Pool {
    ~Pool() { destroyed = true; }
    Helpers idle;
  } pool;
  return &pool.idle;
}

// A call owns its helpers, so a nested call gets others, and a task that ends the process waits for none.
Helpers take_helpers(size_t count) {
  const Inheritance current;
  Helpers taken;
  if (Helpers* idle = idle_helpers()) {
    idle->remove_if([&](const auto& helper) { return helper->inheritance() != current; });
    while (taken.size() < count && !idle->empty()) taken.splice(taken.end(), *idle, idle->begin());
  }
  try {
    while (taken.size() < count) taken.push_back(Helpers::value_type(new Helper(current)));
  } catch (const std::system_error&) {
    // The system has no more threads to give. The next call asks again.
  }
  return taken;
}

}  // namespace

void run_with_helpers(size_t helpers, LateHelper late, const std::function<void(size_t)>& task) {
  if (helpers == 0) return task(0);
  Helpers taken = take_helpers(helpers);
  const Job job(task);
  size_t worker = 0;
  for (const auto& helper : taken) helper->offer(job, ++worker);
  task(0);
  for (const auto& helper : taken) helper->recall(late);
  if (Helpers* idle = idle_helpers()) idle->splice(idle->begin(), taken);
}

}  // namespace tidemill

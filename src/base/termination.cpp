#include "base/termination.h"

#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstdint>

namespace tidemill {
namespace {

constexpr uint64_t kSignalled = 1;
constexpr uint64_t kOneDelay = 2;

// The count of delays and the flag share a word, so that the handler needs no lock.
std::atomic<uint64_t> state = 0;
// A forked child has the handler and the count, but none of the work.
std::atomic<pid_t> owner = 0;

void terminate_now() {
  std::signal(SIGTERM, SIG_DFL);
  kill(getpid(), SIGTERM);
}

void on_signal(int /*number*/) {
  if (getpid() != owner || state.fetch_or(kSignalled) < kOneDelay) terminate_now();
}

// It stays installed, since without a delay it does what the default does.
void install_handler() {
  struct sigaction action = {};
  if (sigaction(SIGTERM, nullptr, &action) != 0 || action.sa_handler != SIG_DFL) return;
  action.sa_handler = on_signal;
  action.sa_flags = SA_RESTART;
  sigaction(SIGTERM, &action, nullptr);
}

}  // namespace

std::shared_ptr<void> delay_termination() {
  static const int registered = pthread_atfork(nullptr, nullptr, [] { state = 0; });
  if (registered != 0) return nullptr;
  const pid_t process = owner = getpid();
  install_handler();
  for (uint64_t before = state; (before & kSignalled) == 0;) {
    if (!state.compare_exchange_weak(before, before + kOneDelay)) continue;
    return {&state, [process](void*) {
              if (getpid() != process) return;
              const uint64_t after = state -= kOneDelay;
              if (after == kSignalled) terminate_now();
            }};
  }
  return nullptr;
}

void heed_termination_from_parent_only() {
  struct sigaction action = {};
  action.sa_sigaction = [](int /*number*/, siginfo_t* info, void* /*context*/) {
    if (info->si_pid == getppid()) _exit(0);
  };
  action.sa_flags = SA_SIGINFO | SA_RESTART;
  sigaction(SIGTERM, &action, nullptr);
}

}  // namespace tidemill

#include "base/parallel.h"

#include <gtest/gtest.h>
#include <pthread.h>
#include <sched.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <barrier>
#include <cfenv>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <latch>
#include <set>
#include <thread>
#include <vector>

#include "tidemill/error.h"

#ifdef __has_feature
#if __has_feature(thread_sanitizer)
#define TIDEMILL_THREAD_SANITIZER
#endif
#endif

namespace tidemill {
namespace {

// Runs `body` once on each of that many threads. It hangs unless they all run at once.
void on_each(size_t threads, const std::function<void(size_t worker)>& body) {
  std::latch all(static_cast<ptrdiff_t>(threads));
  parallel_for(threads, threads, [&](size_t, size_t worker) {
    all.arrive_and_wait();
    body(worker);
  });
}

// The kernel's ids, since a new thread often gets the pthread_t of one that has ended.
std::vector<pid_t> worker_ids(size_t threads) {
  std::vector<pid_t> ids(threads);
  on_each(threads, [&](size_t worker) { ids.at(worker) = gettid(); });
  return ids;
}

// A new thread has an empty pool, and takes its settings with it when it ends.
void on_new_thread(const std::function<void()>& body) {
  std::thread(body).join();
}

std::string thread_status(pid_t id, const std::string& key) {
  std::ifstream in("/proc/self/task/" + std::to_string(id) + "/status");
  std::string word;
  while (in >> word && word != key) {
  }
  in >> word;
  return word;
}

TEST(ParallelFor, VisitsEachItemOnce) {
  for (const size_t threads : {0, 1, 3, 8}) {
    for (size_t count = 0; count < 100; ++count) {
      std::vector<int> visits(count);
      parallel_for(count, threads, [&](size_t item, size_t) { ++visits.at(item); });
      EXPECT_EQ(visits, std::vector<int>(count, 1));
    }
  }
}

TEST(ParallelFor, KeepsItsThreadsAndTheCallerIsWorkerZero) {
  const std::vector<pid_t> first = worker_ids(4);
  EXPECT_EQ(first[0], gettid());
  EXPECT_EQ(std::set(first.begin(), first.end()).size(), 4);
  EXPECT_EQ(worker_ids(2)[1], first[1]);
  EXPECT_EQ(worker_ids(4), first);
}

std::vector<size_t> boundaries(const Shares& shares) {
  std::vector<size_t> all = {shares.begin(0)};
  for (size_t worker = 0; worker < shares.workers(); ++worker) all.push_back(shares.end(worker));
  return all;
}

TEST(Shares, AreWholeGranulesIfThereIsOneForEveryThread) {
  using Items = std::vector<size_t>;
  EXPECT_EQ(boundaries({43, 3, 4}), (Items{0, 12, 28, 43}));
  EXPECT_EQ(boundaries({12, 3, 4}), (Items{0, 4, 8, 12}));
  EXPECT_EQ(boundaries({11, 3, 4}), (Items{0, 3, 7, 11}));
  EXPECT_EQ(boundaries({2, 3, 4}), (Items{0, 1, 2}));
  EXPECT_EQ(boundaries({0, 3, 4}), (Items{0, 0}));
}

TEST(Shares, EachItemIsVisitedOnce) {
  for (const size_t threads : {0, 1, 3, 8}) {
    for (size_t count = 0; count < 100; ++count) {
      std::vector<int> visits(count);
      parallel_for(Shares(count, threads, 4), [&](size_t item, size_t) { ++visits.at(item); });
      EXPECT_EQ(visits, std::vector<int>(count, 1));
    }
  }
}

TEST(Shares, ThreadsThatKeepPaceDoTheItemsThatTheyTouchedFirst) {
  const Shares shares(12, 3, 4);
  std::vector<pid_t> touched(12);
  on_own_threads(shares, [&](size_t begin, size_t end) {
    for (size_t item = begin; item < end; ++item) touched.at(item) = gettid();
  });
  EXPECT_EQ(std::set(touched.begin(), touched.end()).size(), 3);
  // Loops of other widths come in between, as those of other blocks do.
  for (const size_t width : {2, 5}) {
    worker_ids(width);
    std::barrier pace(3);
    std::vector<pid_t> visited(12);
    parallel_for(shares, [&](size_t item, size_t) {
      visited.at(item) = gettid();
      pace.arrive_and_wait();
    });
    EXPECT_EQ(visited, touched);
  }
}

TEST(Shares, AWorkerFinishesItsOwnAndThenThoseOfOneThatIsStuck) {
  std::latch both_began(2);
  std::latch others_done(7);
  std::vector<size_t> order;
  parallel_for(Shares(8, 2, 4), [&](size_t item, size_t worker) {
    if (item % 4 == 0) both_began.arrive_and_wait();
    if (worker == 0) return others_done.wait();
    order.push_back(item);
    others_done.count_down();
  });
  EXPECT_EQ(order, (std::vector<size_t>{4, 5, 6, 7, 1, 2, 3}));
}

TEST(ParallelFor, PassesOnAnErrorFromAnyWorkerAndKeepsItsThreads) {
  const std::vector<pid_t> before = worker_ids(3);
  for (size_t failing = 0; failing < 3; ++failing) {
    const auto body = [&](size_t worker) {
      if (worker == failing) throw Error("no");
    };
    EXPECT_THROW(on_each(3, body), Error);
  }
  EXPECT_EQ(worker_ids(3), before);
}

TEST(ParallelFor, ConcurrentCallersDoNotWaitForEachOthersThreads) {
  constexpr int kCallers = 3;
  constexpr int kThreads = 4;
  constexpr int kRounds = 20;
  int meetings = 0;
  std::barrier all(kCallers * kThreads, [&]() noexcept { ++meetings; });
  std::vector<std::jthread> callers(kCallers);
  for (std::jthread& caller : callers) {
    caller = std::jthread([&] {
      for (int round = 0; round < kRounds; ++round) on_each(kThreads, [&](size_t) { all.arrive_and_wait(); });
    });
  }
  callers.clear();
  EXPECT_EQ(meetings, kRounds);
}

TEST(ParallelFor, NestedLoopsHaveThreadsOfTheirOwn) {
  std::vector<pid_t> ids(9);
  std::latch all(9);
  on_each(3, [&](size_t outer) {
    on_each(3, [&](size_t inner) {
      all.arrive_and_wait();
      ids[3 * outer + inner] = gettid();
    });
  });
  EXPECT_EQ(std::set(ids.begin(), ids.end()).size(), 9);
}

TEST(ParallelFor, IdleThreadsSleep) {
  const pid_t helper = worker_ids(2)[1];
  // A thread that spins stays runnable, and this never ends.
  while (thread_status(helper, "State:") == "R") std::this_thread::yield();
  EXPECT_EQ(thread_status(helper, "State:"), "S");
}

TEST(ParallelFor, ThreadsEndWithTheirCaller) {
  std::atomic<int> ended = 0;
  on_new_thread([&] {
    on_each(3, [&](size_t) {
      thread_local const std::shared_ptr<void> at_end(nullptr, [&](void*) { ++ended; });
    });
    EXPECT_EQ(ended, 0);
  });
  EXPECT_EQ(ended, 3);
}

TEST(ParallelFor, WorksWithTheThreadsThatItHasWhenNoMoreStart) {
  on_new_thread([] {
    const std::vector<pid_t> two = worker_ids(2);
    pthread_attr_t usual;
    pthread_attr_t impossible;
    pthread_getattr_default_np(&usual);
    pthread_attr_init(&impossible);
    pthread_attr_setstacksize(&impossible, size_t{1} << 60);
    pthread_setattr_default_np(&impossible);
    EXPECT_THROW(std::jthread([] {}), std::system_error);

    std::vector<pid_t> ids(100);
    std::latch both(2);
    parallel_for(ids.size(), 8, [&](size_t item, size_t) {
      if (item < 2) both.arrive_and_wait();
      ids[item] = gettid();
    });
    EXPECT_EQ(std::set(ids.begin(), ids.end()), std::set(two.begin(), two.end()));

    pthread_setattr_default_np(&usual);
    pthread_attr_destroy(&usual);
    pthread_attr_destroy(&impossible);
    EXPECT_EQ(worker_ids(8)[1], two[1]);
  });
}

TEST(ParallelFor, WorkersRoundAsTheirCallerDoesNow) {
  for (const int mode : {FE_UPWARD, FE_DOWNWARD, FE_TONEAREST}) {
    std::fesetround(mode);
    const volatile float three = 3;
    const volatile float third = 1 / three;
    on_each(3, [&](size_t) { EXPECT_EQ(1 / three, third); });
  }
}

TEST(ParallelFor, WorkersFollowTheirCallersCoresAndPriority) {
  on_new_thread([] {
    worker_ids(3);
    cpu_set_t one{};
    CPU_SET(sched_getcpu(), &one);
    ASSERT_EQ(sched_setaffinity(0, sizeof one, &one), 0);
    on_each(3, [&](size_t) {
      cpu_set_t cores{};
      sched_getaffinity(0, sizeof cores, &cores);
      EXPECT_TRUE(CPU_EQUAL(&cores, &one));
    });

    const int nice = std::min(getpriority(PRIO_PROCESS, 0) + 1, 19);
    ASSERT_EQ(setpriority(PRIO_PROCESS, 0, nice), 0);
    on_each(3, [&](size_t) { EXPECT_EQ(getpriority(PRIO_PROCESS, 0), nice); });
  });
}

TEST(ParallelFor, WorkersHaveTheirCallersSignalMask) {
  sigset_t signal;
  sigemptyset(&signal);
  sigaddset(&signal, SIGUSR1);
  for (const int how : {SIG_BLOCK, SIG_UNBLOCK}) {
    pthread_sigmask(how, &signal, nullptr);
    on_each(3, [&](size_t) {
      sigset_t mask;
      pthread_sigmask(SIG_SETMASK, nullptr, &mask);
      EXPECT_EQ(sigismember(&mask, SIGUSR1), how == SIG_BLOCK);
    });
  }
}

// Runs `body` in a fresh process, which then exits. SIGALRM ends one that hangs.
void expect_clean_exit(const std::function<void()>& body) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT((alarm(60), body(), std::exit(0)), testing::ExitedWithCode(0), "");
}

TEST(ParallelFor, IdleThreadsTakeNoSignal) {
  expect_clean_exit([] {
    worker_ids(3);
    sigset_t signal;
    sigemptyset(&signal);
    sigaddset(&signal, SIGTERM);
    pthread_sigmask(SIG_BLOCK, &signal, nullptr);
    kill(getpid(), SIGTERM);
    worker_ids(3);
  });
}

TEST(ParallelFor, AnyWorkerMayEndTheProcessWhileOthersAreBusy) {
  for (const size_t exiting : {0, 1}) {
    expect_clean_exit([&] {
      worker_ids(4);
      on_each(3, [&](size_t worker) {
        if (worker == exiting) std::exit(0);
        while (true) pause();
      });
    });
  }
}

TEST(ParallelFor, WorksInAnExitHandlerAfterThePoolHasGone) {
  expect_clean_exit([] {
    worker_ids(3);
    std::atexit([] { worker_ids(3); });
  });
}

class ParallelForAfterFork : public testing::Test {
 protected:
  void SetUp() override {
#ifdef TIDEMILL_THREAD_SANITIZER
    GTEST_SKIP() << "ThreadSanitizer cannot start threads in the child of a process that has several";
#endif
  }

  static void expect_child_exits(const std::function<void()>& body) {
    std::fflush(nullptr);
    const pid_t child = fork();
    if (child == 0) {
      alarm(60);
      // This runs after the pool is destroyed, and before LeakSanitizer misses the parent's threads.
      std::atexit([] { _exit(0); });
      body();
      std::exit(0);
    }
    int status = -1;
    waitpid(child, &status, 0);
    EXPECT_EQ(status, 0);
  }
};

TEST_F(ParallelForAfterFork, AChildStartsThreadsOfItsOwn) {
  const std::vector<pid_t> before = worker_ids(3);
  expect_child_exits([] {});
  expect_child_exits([] { worker_ids(3); });
  EXPECT_EQ(worker_ids(3), before);
}

TEST_F(ParallelForAfterFork, AChildForkedDuringAnotherThreadsLoopWorks) {
  std::latch running(4);
  std::latch forked(1);
  const std::jthread other([&] {
    on_each(3, [&](size_t) {
      running.count_down();
      forked.wait();
    });
  });
  running.arrive_and_wait();
  expect_child_exits([] { worker_ids(3); });
  forked.count_down();
}

}  // namespace
}  // namespace tidemill

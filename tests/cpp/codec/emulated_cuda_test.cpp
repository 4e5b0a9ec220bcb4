// The emulation's scheduler, and tests that it is as unforgiving as it claims.
#include "codec/emulated_cuda.h"

#include <gtest/gtest.h>
#include <ucontext.h>

#include <array>
#include <optional>
#include <stdexcept>
#include <thread>
#include <vector>

#include "base/buffer.h"

// Present only under AddressSanitizer, which must be told of each change of stack. ThreadSanitizer needs no
// telling: the fibers of a launch share a thread of their own, and to it they are one sequence of calls.
extern "C" {
__attribute__((weak)) void __sanitizer_start_switch_fiber(void** fake_stack, const void* bottom, size_t size);
__attribute__((weak)) void __sanitizer_finish_switch_fiber(void* fake_stack, const void** bottom,
                                                           size_t* size);
__attribute__((weak)) void __asan_unpoison_memory_region(const volatile void* start, size_t size);
}

namespace emulation {
namespace {

#ifdef __x86_64__

// swapcontext makes a system call, which would be nine tenths of the emulation's time.
using Context = void*;
extern "C" void tidemill_switch_context(Context* from, Context* to);
asm(R"(
  .pushsection .text
tidemill_switch_context:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov (%rsi), %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .popsection
)");

void prepare(Context& context, tidemill::Bytes stack, void (*entry)()) {
  // Six registers, the address to return to, and a null caller.
  auto* frame = reinterpret_cast<void**>(stack.data() + stack.size()) - 8;
  frame[6] = reinterpret_cast<void*>(entry);
  context = frame;
}

#else

using Context = ucontext_t;
constexpr auto tidemill_switch_context = swapcontext;

void prepare(Context& context, tidemill::Bytes stack, void (*entry)()) {
  getcontext(&context);
  context.uc_stack = {stack.data(), 0, stack.size()};
  makecontext(&context, entry, 0);
}

#endif

constexpr size_t kStackBytes = (32 << 10) + 64;

struct Fiber {
  Context context{};
  const void* stack = nullptr;
  size_t stack_bytes = 0;
  // Empty once the thread has left the kernel.
  std::optional<Meeting> waiting;
  uint64_t value = 0;
};

struct Block {
  const std::function<void()>& kernel;
  bool backwards;
  std::vector<Fiber> fibers;
  Fiber scheduler{};
  std::array<uint64_t, 33> brought{};
  bool all_true = false;
  bool partial_mask = false;
};

Block* block = nullptr;

void switch_to(Fiber& from, Fiber& to) {
  void* fake_stack = nullptr;
  if (__sanitizer_start_switch_fiber) __sanitizer_start_switch_fiber(&fake_stack, to.stack, to.stack_bytes);
  tidemill_switch_context(&from.context, &to.context);
  if (__sanitizer_finish_switch_fiber) __sanitizer_finish_switch_fiber(fake_stack, nullptr, nullptr);
}

// Hands the turn to the warp's next lane, or from its last to the scheduler.
void yield(std::optional<Meeting> waiting, uint64_t value) {
  Fiber& self = block->fibers[threadIdx.x];
  self.waiting = waiting;
  self.value = value;
  if (threadIdx.x % 32 == (block->backwards ? 0 : 31)) return switch_to(self, block->scheduler);
  threadIdx.x += block->backwards ? -1 : 1;
  switch_to(self, block->fibers[threadIdx.x]);
}

void run_fiber() {
  if (__sanitizer_finish_switch_fiber) {
    // The very first fiber is entered from the scheduler, and so learns its stack.
    const bool first = block->scheduler.stack == nullptr;
    __sanitizer_finish_switch_fiber(nullptr, first ? &block->scheduler.stack : nullptr,
                                    first ? &block->scheduler.stack_bytes : nullptr);
  }
  for (;;) {
    block->kernel();
    yield(std::nullopt, 1);
  }
}

// Runs a warp up to the block's next barrier, or out of the kernel. Whether its lanes kept together.
bool run_warp(uint32_t first) {
  const Fiber* lanes = &block->fibers[first];
  for (;;) {
    threadIdx.x = first + (block->backwards ? 31 : 0);
    switch_to(block->scheduler, block->fibers[threadIdx.x]);
    block->brought[32] = 0;
    for (uint32_t lane = 0; lane < 32; ++lane) {
      if (lanes[lane].waiting != lanes[0].waiting) return false;
      block->brought[32] += block->brought[lane] = lanes[lane].value;
    }
    if (!lanes[0].waiting || lanes[0].waiting == Meeting::kBlock) return true;
  }
}

bool run_block() {
  const auto threads = static_cast<uint32_t>(block->fibers.size());
  do {
    for (uint32_t done = 0; done < threads; done += 32) {
      if (!run_warp(block->backwards ? threads - 32 - done : done)) return false;
    }
    block->all_true = true;
    for (const Fiber& fiber : block->fibers) {
      if (fiber.waiting != block->fibers[0].waiting) return false;
      block->all_true &= fiber.value != 0;
    }
  } while (block->fibers[0].waiting);
  return !block->partial_mask;
}

}  // namespace

const uint64_t* meet_warp(uint32_t mask, Meeting meeting, uint64_t value) {
  block->partial_mask |= mask != 0xFFFFFFFF;
  yield(meeting, value);
  return block->brought.data();
}

bool meet_block(bool value) {
  yield(Meeting::kBlock, value);
  return block->all_true;
}

void launch(uint32_t blocks, uint32_t threads, bool backwards, const std::function<void()>& kernel) {
  const tidemill::Buffer stacks(threads * kStackBytes);
  Block state{kernel, backwards, std::vector<Fiber>(threads)};
  for (uint32_t i = 0; i < threads; ++i) {
    const tidemill::Bytes stack = stacks.bytes().subspan(i * kStackBytes, kStackBytes);
    state.fibers[i].stack = stack.data();
    state.fibers[i].stack_bytes = stack.size();
    prepare(state.fibers[i].context, stack, run_fiber);
  }
  block = &state;
  bool together = true;
  std::thread([&] {
    for (blockIdx.x = 0; together && blockIdx.x < blocks; ++blockIdx.x) together = run_block();
  }).join();
  block = nullptr;
  // The fibers are abandoned in mid-call, with their frames' red zones still marked.
  if (__asan_unpoison_memory_region) __asan_unpoison_memory_region(stacks.data(), stacks.size());
  if (!together) throw std::logic_error("the threads of a block did not all reach the same synchronisation");
}

TEST(Emulation, LanesExchangeValues) {
  std::array<std::array<uint32_t, 3>, 64> seen{};
  launch(1, 64, false, [&] {
    const uint32_t id = threadIdx.x;
    seen[id] = {__ballot_sync(~0U, id % 2), __shfl_xor_sync(~0U, id, 3), __shfl_sync(~0U, id, 0)};
  });
  for (uint32_t id = 0; id < 64; ++id) EXPECT_EQ(seen[id], (std::array{0xAAAAAAAA, id ^ 3, id / 32 * 32}));
}

TEST(Emulation, AMissingBarrierShowsInOneOrderOrTheOther) {
  for (const bool with_barrier : {false, true}) {
    int stale = 0;
    for (const bool backwards : {false, true}) {
      bool written = false;
      launch(1, 64, backwards, [&] {
        if (threadIdx.x == 0) written = true;
        if (with_barrier) __syncthreads();
        stale += !written;
      });
    }
    EXPECT_EQ(stale, with_barrier ? 0 : 63);
  }
}

TEST(Emulation, RefusesDivergentSynchronisation) {
  EXPECT_THROW(launch(1, 32, false, [] { threadIdx.x == 5 ? void() : __syncwarp(); }), std::logic_error);
  EXPECT_THROW(launch(1, 64, false, [] { threadIdx.x < 32 ? void() : __syncthreads(); }), std::logic_error);
}

}  // namespace emulation

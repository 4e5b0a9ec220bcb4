#include "kernel/fiber.h"

#include <cstdint>

#ifndef __x86_64__
#error "The simulated GPU switches stacks in x86-64 assembly."
#endif

// Only the registers that a callee must preserve need saving.
asm(R"(
  .pushsection .text
  .globl gpu_sim_switch_fiber
  .hidden gpu_sim_switch_fiber
gpu_sim_switch_fiber:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .popsection
)");

namespace gpu_sim {

Fiber make_fiber(std::span<std::byte> stack, void (*start)()) {
  constexpr int kSavedRegisters = 6;
  // A function expects its stack to be 8 bytes short of a multiple of 16, as after a call.
  auto* top = reinterpret_cast<uintptr_t*>(reinterpret_cast<uintptr_t>(stack.data() + stack.size()) & -16);
  top[-1] = 0;
  top[-2] = reinterpret_cast<uintptr_t>(start);
  return top - 2 - kSavedRegisters;
}

}  // namespace gpu_sim

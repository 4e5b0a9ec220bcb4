#include "machine/contexts.h"

#include <array>

#include "machine/refusal.h"

namespace gpu_sim {
namespace {

constexpr uintptr_t kFirstHandle = 0x100;

// It has no destructor, since static objects still free CUDA resources after the thread's have been
// destroyed.
struct Stack {
  std::array<int, 64> devices;
  size_t depth;
};

thread_local Stack stack;

CUcontext handle_of(int device) {
  return reinterpret_cast<CUcontext>(kFirstHandle + device);
}

}  // namespace

void Contexts::check_device(int device) const {
  if (device < 0 || device >= settings_.devices) throw Refusal{CUDA_ERROR_INVALID_DEVICE};
}

CUcontext Contexts::retain(int device) {
  check_device(device);
  if (active_.insert(device).second) counters_.move_level("context." + std::to_string(device), 1);
  return handle_of(device);
}

void Contexts::push(CUcontext context) {
  const int device = device_of(context);
  require(stack.depth < stack.devices.size(), CUDA_ERROR_INVALID_CONTEXT,
          "contexts are being pushed and never popped");
  stack.devices[stack.depth++] = device;
}

CUcontext Contexts::pop() {
  require(stack.depth != 0, CUDA_ERROR_INVALID_CONTEXT, "this thread has no context to pop");
  return handle_of(stack.devices[--stack.depth]);
}

void Contexts::set_current(CUcontext context) {
  if (context != nullptr) device_of(context);
  if (stack.depth != 0) pop();
  if (context != nullptr) push(context);
}

CUcontext Contexts::current() const {
  return stack.depth != 0 ? handle_of(*current_device()) : nullptr;
}

std::optional<int> Contexts::current_device() const {
  if (stack.depth == 0) return std::nullopt;
  return stack.devices[stack.depth - 1];
}

int Contexts::device_of(CUcontext context) const {
  for (const int device : active_) {
    if (handle_of(device) == context) return device;
  }
  throw Misuse{CUDA_ERROR_INVALID_CONTEXT, "no such context"};
}

}  // namespace gpu_sim

// PTX's memory accesses. Each function turns an address into the bytes behind it, after checking its space,
// range and alignment. An access past a global allocation meets an unmapped page instead.
#pragma once

#include <cstring>

#include "kernel/address_spaces.h"
#include "kernel/thread.h"

namespace gpu_sim::ptx {

enum Access { kLoad, kStore };

GPU_SIM_INLINE bool misaligned(uint64_t address, uint32_t bytes) {
  return (address & (bytes - 1)) != 0;
}

[[noreturn, gnu::cold, gnu::noinline]] inline void bad_access(const char* out_of_range, uint64_t address,
                                                              uint32_t bytes) {
  fault(misaligned(address, bytes) ? "misaligned access" : out_of_range, address);
}

GPU_SIM_INLINE std::byte* shared_at(Thread& thread, uint32_t address, uint32_t bytes, Access) {
  const uint64_t offset = address - kFirstSharedAddress;
  if (misaligned(address, bytes) || offset + bytes > thread.shared_bytes)
    bad_access("access outside shared memory", address, bytes);
  return thread.shared + offset;
}

[[gnu::noinline]] inline std::byte* local_at(Thread& thread, uint32_t address, uint32_t bytes, Access) {
  const uint64_t offset = address - kFirstLocalAddress;
  if (misaligned(address, bytes) || offset + bytes > thread.local_bytes)
    bad_access("access outside local memory", address, bytes);
  return thread.local + offset;
}

[[gnu::noinline]] inline std::byte* const_at(Thread& thread, uint64_t address, uint32_t bytes,
                                             Access access) {
  const uint64_t offset = address - kConstantWindow;
  if (misaligned(address, bytes) || offset >= kSmallWindowBytes || offset + bytes > thread.constants.size())
    bad_access("access outside this device's memory", address, bytes);
  if (access == kStore) fault("store to a module's variable, which is read-only here", address);
  return reinterpret_cast<std::byte*>(const_cast<uint8_t*>(&thread.constants[offset]));
}

[[gnu::noinline]] inline std::byte* global_at(Thread& thread, uint64_t address, uint32_t bytes,
                                              Access access) {
  // nvcc puts constant tables in the global space too.
  if (address - thread.device_window >= kDeviceWindowBytes) return const_at(thread, address, bytes, access);
  if (misaligned(address, bytes)) fault("misaligned access", address);
  auto* found = reinterpret_cast<std::byte*>(address + kBackingOffset);
  if (access == kStore && thread.watch_stores) note_store(found);
  return found;
}

[[gnu::noinline]] inline std::byte* generic_at(Thread& thread, uint64_t address, uint32_t bytes,
                                               Access access) {
  if (address - kSharedWindow < kSmallWindowBytes) return shared_at(thread, address, bytes, access);
  if (address - kLocalWindow < kSmallWindowBytes) return local_at(thread, address, bytes, access);
  return global_at(thread, address, bytes, access);
}

// What cvta adds or takes away.
inline constexpr uint64_t window_shared = kSharedWindow, window_local = kLocalWindow;
inline constexpr uint64_t window_global = 0, window_const = 0;

// A .local array, which lasts as long as the call of its function.
class LocalArray {
 public:
  LocalArray(Thread& thread, uint32_t bytes, uint32_t alignment)
      : thread_(thread), before_(thread.local_bytes), offset_((before_ + alignment - 1) & -alignment) {
    thread.local_bytes = offset_ + bytes;
    if (thread.local_bytes > kLocalBytes) fault("too much local memory", thread.local_bytes);
    std::memset(thread.local + offset_, 0xCD, bytes);
  }

  LocalArray(const LocalArray&) = delete;
  ~LocalArray() { thread_.local_bytes = before_; }

  uint64_t address() const { return kFirstLocalAddress + offset_; }

 private:
  Thread& thread_;
  uint32_t before_;
  uint32_t offset_;
};

}  // namespace gpu_sim::ptx

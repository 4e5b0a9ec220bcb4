// Where each kind of memory lies among 64-bit addresses.
#pragma once

#include <cstdint>

namespace gpu_sim {

inline constexpr int kMostDevices = 8;

// Device addresses are reserved on the host but never mapped, so a host access to one faults. The bytes are
// at the address plus kBackingOffset, which only the simulator knows.
inline constexpr uint64_t kFirstDeviceAddress = 0x200000000000;
inline constexpr uint64_t kDeviceWindowBytes = uint64_t{1} << 40;
inline constexpr uint64_t kBackingOffset = kMostDevices * kDeviceWindowBytes;

constexpr uint64_t device_window(int device) {
  return kFirstDeviceAddress + device * kDeviceWindowBytes;
}

constexpr bool is_device_address(uint64_t address) {
  return address - kFirstDeviceAddress < kBackingOffset;
}

// A kernel's generic addresses are these plus the address within the space.
inline constexpr uint64_t kSharedWindow = 0x7000000000000000;
inline constexpr uint64_t kLocalWindow = 0x7100000000000000;
inline constexpr uint64_t kConstantWindow = 0x7200000000000000;
inline constexpr uint64_t kSmallWindowBytes = uint64_t{1} << 24;

// Neither space starts at zero, so an offset that is mistaken for an address faults.
inline constexpr uint32_t kFirstSharedAddress = 1024;
inline constexpr uint32_t kFirstLocalAddress = 1 << 20;

}  // namespace gpu_sim

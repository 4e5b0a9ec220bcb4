// Device allocations and pinned host ranges. Guarded by the machine's lock.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <map>
#include <string>

#include "kernel/address_spaces.h"
#include "machine/counters.h"
#include "machine/settings.h"

namespace gpu_sim {

// tidemill calls the driver API and PyTorch the runtime, so this tells their traffic apart.
enum class Api { kDriver, kRuntime };

inline std::string name_of(Api api) {
  return api == Api::kDriver ? "driver" : "runtime";
}

inline int device_of(uint64_t address) {
  return (address - kFirstDeviceAddress) / kDeviceWindowBytes;
}

// The bytes behind a host or device address.
inline std::byte* backing(uint64_t address) {
  return reinterpret_cast<std::byte*>(is_device_address(address) ? address + kBackingOffset : address);
}

enum class Residence { kDevice, kPinned, kPageable };

class Memory {
 public:
  Memory(const Settings& settings, Counters& counters);

  // The bytes start as 0xFF, a NaN in every float type, and end within 256 bytes of an unmapped page.
  uint64_t allocate(Api api, int device, uint64_t bytes);
  void free(uint64_t address);
  uint64_t free_bytes(int device) const;

  void pin(Api api, uint64_t address, uint64_t bytes);
  void unpin(uint64_t address);

  // Refuses a range that is not wholly in one allocation, in one pinned range, or outside them all.
  Residence locate(uint64_t address, uint64_t bytes) const;

 private:
  struct Range {
    uint64_t bytes;
    Api api;
  };

  // The lowest range that shares a byte with the given one.
  std::map<uint64_t, Range>::const_iterator overlap(uint64_t address, uint64_t bytes) const;
  void count(const std::string& level, Api api, int64_t change);

  const Settings& settings_;
  Counters& counters_;
  int rubbish_file_;
  std::map<uint64_t, Range> ranges_;
  std::array<uint64_t, kMostDevices> allocated_{};
  // Addresses are never used twice, so a use after free always faults.
  std::array<uint64_t, kMostDevices> next_offset_{};
  std::map<Api, uint64_t> pinned_;
};

}  // namespace gpu_sim

#include "machine/memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <vector>

#include "machine/refusal.h"

namespace gpu_sim {
namespace {

constexpr uint64_t kPageBytes = 4096;
constexpr uint64_t kAlignment = 256;  // All that CUDA promises.
constexpr uint64_t kGapBytes = 2 << 20;
constexpr uint64_t kRubbishBytes = 8 << 20;

uint64_t round_up(uint64_t value, uint64_t unit) {
  return (value + unit - 1) / unit * unit;
}

void check_system_call(bool succeeded, const char* action) {
  if (succeeded) return;
  std::perror(action);
  std::abort();
}

void reserve(uint64_t address, uint64_t bytes, int placement) {
  void* wanted = reinterpret_cast<void*>(address);
  check_system_call(mmap(wanted, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | placement,
                         -1, 0) == wanted,
                    "gpu_sim: cannot reserve the device addresses");
}

// Private mappings of this file hold rubbish without costing memory until they are written.
int make_rubbish_file() {
  const int file = memfd_create("gpu_sim", MFD_CLOEXEC);
  const std::vector<uint8_t> rubbish(kRubbishBytes, 0xFF);
  check_system_call(file >= 0 && write(file, rubbish.data(), rubbish.size()) == ssize_t{kRubbishBytes},
                    "gpu_sim: cannot make a file in memory");
  return file;
}

}  // namespace

Memory::Memory(const Settings& settings, Counters& counters)
    : settings_(settings), counters_(counters), rubbish_file_(make_rubbish_file()) {
  reserve(kFirstDeviceAddress, 2 * kBackingOffset, MAP_FIXED_NOREPLACE);
}

uint64_t Memory::allocate(Api api, int device, uint64_t bytes) {
  require(bytes != 0, CUDA_ERROR_INVALID_VALUE, "the size is zero");
  const uint64_t mapped = round_up(bytes, kPageBytes);
  const uint64_t offset = next_offset_[device] + kGapBytes;
  if (bytes > free_bytes(device) || offset + mapped > kDeviceWindowBytes)
    throw Refusal{CUDA_ERROR_OUT_OF_MEMORY};
  const uint64_t start = device_window(device) + offset;
  for (uint64_t done = 0; done < mapped; done += kRubbishBytes) {
    check_system_call(
        mmap(backing(start + done), std::min(kRubbishBytes, mapped - done), PROT_READ | PROT_WRITE,
             MAP_PRIVATE | MAP_NORESERVE | MAP_FIXED, rubbish_file_, 0) != MAP_FAILED,
        "gpu_sim: cannot map device memory");
  }
  next_offset_[device] = offset + mapped;
  const uint64_t address = start + mapped - round_up(bytes, kAlignment);
  ranges_[address] = {bytes, api};
  allocated_[device] += bytes;
  count("device_bytes", api, bytes);
  return address;
}

void Memory::free(uint64_t address) {
  require(is_device_address(address) && ranges_.contains(address), CUDA_ERROR_INVALID_VALUE,
          "no allocation starts at this address");
  const Range range = ranges_.extract(address).mapped();
  reserve(address / kPageBytes * kPageBytes + kBackingOffset, round_up(range.bytes, kPageBytes), MAP_FIXED);
  allocated_[device_of(address)] -= range.bytes;
  count("device_bytes", range.api, -range.bytes);
}

uint64_t Memory::free_bytes(int device) const {
  return settings_.gpu.memory_bytes - std::min(settings_.gpu.memory_bytes, allocated_[device]);
}

void Memory::pin(Api api, uint64_t address, uint64_t bytes) {
  require(address != 0 && bytes != 0 && !is_device_address(address), CUDA_ERROR_INVALID_VALUE,
          "this is not a range of host memory");
  // Not a misuse: trying is the usual way to learn that someone else has pinned the memory.
  if (overlap(address, bytes) != ranges_.end()) throw Refusal{CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED};
  const uint64_t limit = api == Api::kDriver ? settings_.driver_pin_limit : settings_.runtime_pin_limit;
  if (pinned_[api] + bytes > limit) throw Refusal{CUDA_ERROR_OUT_OF_MEMORY};
  ranges_[address] = {bytes, api};
  pinned_[api] += bytes;
  count("pinned_bytes", api, bytes);
}

void Memory::unpin(uint64_t address) {
  require(!is_device_address(address) && ranges_.contains(address), CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED,
          "no pinned range starts at this address");
  const Range range = ranges_.extract(address).mapped();
  pinned_[range.api] -= range.bytes;
  count("pinned_bytes", range.api, -range.bytes);
}

Residence Memory::locate(uint64_t address, uint64_t bytes) const {
  const auto found = overlap(address, bytes);
  const bool inside = found != ranges_.end() && found->first <= address &&
                      address + bytes <= found->first + found->second.bytes;
  if (is_device_address(address)) {
    require(inside, CUDA_ERROR_INVALID_VALUE, "the range is not within one device allocation");
    return Residence::kDevice;
  }
  // CUDA goes by the first byte, so a range that merely runs into pinned memory is pageable.
  if (found == ranges_.end() || found->first > address) return Residence::kPageable;
  require(inside, CUDA_ERROR_INVALID_VALUE, "the range runs past the end of a pinned range");
  return Residence::kPinned;
}

std::map<uint64_t, Memory::Range>::const_iterator Memory::overlap(uint64_t address, uint64_t bytes) const {
  const auto next = ranges_.upper_bound(address);
  if (next != ranges_.begin()) {
    const auto previous = std::prev(next);
    if (address < previous->first + previous->second.bytes) return previous;
  }
  return next != ranges_.end() && next->first < address + bytes ? next : ranges_.end();
}

void Memory::count(const std::string& level, Api api, int64_t change) {
  counters_.move_level(level, change);
  counters_.move_level(level + "." + name_of(api), change);
}

}  // namespace gpu_sim

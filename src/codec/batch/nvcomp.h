// zstd on the GPU, by NVIDIA's nvCOMP 6. The library is proprietary, so it is found at run time and the few
// calls that are needed are declared here, after its nvcomp/zstd.h.
#pragma once

#include <array>
#include <span>
#include <vector>

#include "device/device.h"

namespace tidemill::codec {

// Each returns 0 for success. All arrays are in device memory.
struct NvcompApi {
  // Passed by value. Zeros are the defaults, for both directions.
  struct Options {
    std::array<char, 64> bytes;
  };
  using TempSize = int (*)(size_t chunks, size_t largest, Options, size_t* temp_bytes, size_t total,
                           void* stream);

  int (*frame_bound)(size_t bytes, Options, size_t* bound);
  TempSize compress_temp;
  TempSize decompress_temp;
  int (*compress)(const void* const* from, const size_t* from_bytes, size_t largest, size_t chunks,
                  void* temp, size_t temp_bytes, void* const* to, size_t* written, Options, int* statuses,
                  void* stream);
  int (*decompress)(const void* const* from, const size_t* from_bytes, const size_t* to_bytes,
                    size_t* written, size_t chunks, void* temp, size_t temp_bytes, void* const* to, Options,
                    int* statuses, void* stream);
};

// Null unless the process has loaded libnvcomp.so.6, or the system's loader finds it.
const NvcompApi* find_nvcomp();

// Device memory aligned to 8 bytes. To compress, `to` has frame_bound's room. nvCOMP does not survive a
// damaged frame, so its checksum must have been checked.
struct ZstdTask {
  ConstBytes from;
  Bytes to;
};

enum class Direction : uint8_t { kCompress, kDecompress };

// Returns the bytes that each task wrote, or 0 where it failed or `temp`, aligned to 256 bytes, was too
// small. The device must be current.
std::vector<size_t> run_nvcomp(const NvcompApi& api, Direction direction, std::span<const ZstdTask> tasks,
                               Bytes temp, device::Stream& stream);

}  // namespace tidemill::codec

// The part of CUDA's driver API that tidemill calls, declared here so that the build needs no toolkit.
// The symbols are CUDA 12.0's, which every later driver keeps. tests/cpp/device/driver_api_check.cpp holds
// each declaration against cuda.h.
#pragma once

#include <cstddef>

struct CUarray_st;
struct CUctx_st;
struct CUevent_st;
struct CUfunc_st;
struct CUmod_st;
struct CUstream_st;

namespace tidemill::device::cuda {

using Status = int;
using Address = unsigned long long;

inline constexpr Status kSuccess = 0;
inline constexpr Status kOutOfMemory = 2;
inline constexpr int kMultiprocessorCount = 16;
inline constexpr int kCapabilityMajor = 75;
inline constexpr int kCapabilityMinor = 76;
inline constexpr int kRelaxedCapture = 2;
inline constexpr int kHostMemory = 1;
inline constexpr int kDeviceMemory = 2;
inline constexpr unsigned kPortablePinning = 1;
inline constexpr unsigned kNonBlockingStream = 1;
inline constexpr unsigned kSleepingEvent = 1;
inline constexpr unsigned kUntimedEvent = 2;

struct Copy2D {
  struct Side {
    size_t x = 0;
    size_t y = 0;
    int memory = 0;
    const void* host = nullptr;
    Address device = 0;
    CUarray_st* array = nullptr;
    size_t pitch = 0;
  };
  Side from;
  Side to;
  size_t row_bytes = 0;
  size_t rows = 0;
};

// CALL(our name, CUDA's name, the version suffix of its symbol, parameters...). Each returns a Status.
#define TIDEMILL_DRIVER_CALLS(CALL)                                                                      \
  CALL(init, cuInit, , unsigned)                                                                         \
  CALL(get_version, cuDriverGetVersion, , int*)                                                          \
  CALL(describe_status, cuGetErrorString, , Status, const char**)                                        \
  CALL(count_devices, cuDeviceGetCount, , int*)                                                          \
  CALL(get_device, cuDeviceGet, , int*, int)                                                             \
  CALL(get_attribute, cuDeviceGetAttribute, , int*, int, int)                                            \
  CALL(retain_primary_context, cuDevicePrimaryCtxRetain, , CUctx_st**, int)                              \
  CALL(push_context, cuCtxPushCurrent, _v2, CUctx_st*)                                                   \
  CALL(pop_context, cuCtxPopCurrent, _v2, CUctx_st**)                                                    \
  CALL(exchange_capture_mode, cuThreadExchangeStreamCaptureMode, , int*)                                 \
  CALL(allocate, cuMemAlloc, _v2, Address*, size_t)                                                      \
  CALL(free, cuMemFree, _v2, Address)                                                                    \
  CALL(get_memory_info, cuMemGetInfo, _v2, size_t*, size_t*)                                             \
  CALL(pin, cuMemHostRegister, _v2, void*, size_t, unsigned)                                             \
  CALL(unpin, cuMemHostUnregister, , void*)                                                              \
  CALL(upload, cuMemcpyHtoDAsync, _v2, Address, const void*, size_t, CUstream_st*)                       \
  CALL(download, cuMemcpyDtoHAsync, _v2, void*, Address, size_t, CUstream_st*)                           \
  CALL(copy_2d, cuMemcpy2DAsync, _v2, const Copy2D*, CUstream_st*)                                       \
  CALL(fill, cuMemsetD8Async, , Address, unsigned char, size_t, CUstream_st*)                            \
  CALL(create_stream, cuStreamCreate, , CUstream_st**, unsigned)                                         \
  CALL(destroy_stream, cuStreamDestroy, _v2, CUstream_st*)                                               \
  CALL(synchronize_stream, cuStreamSynchronize, , CUstream_st*)                                          \
  CALL(wait_for_event, cuStreamWaitEvent, , CUstream_st*, CUevent_st*, unsigned)                         \
  CALL(create_event, cuEventCreate, , CUevent_st**, unsigned)                                            \
  CALL(destroy_event, cuEventDestroy, _v2, CUevent_st*)                                                  \
  CALL(record_event, cuEventRecord, , CUevent_st*, CUstream_st*)                                         \
  CALL(synchronize_event, cuEventSynchronize, , CUevent_st*)                                             \
  CALL(time_events, cuEventElapsedTime, , float*, CUevent_st*, CUevent_st*)                              \
  CALL(load_module, cuModuleLoadData, , CUmod_st**, const void*)                                         \
  CALL(get_function, cuModuleGetFunction, , CUfunc_st**, CUmod_st*, const char*)                         \
  CALL(get_occupancy, cuOccupancyMaxActiveBlocksPerMultiprocessor, , int*, CUfunc_st*, int, size_t)      \
  CALL(launch, cuLaunchKernel, , CUfunc_st*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, \
       unsigned, CUstream_st*, void**, void**)

struct DriverApi {
// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define TIDEMILL_DECLARE(name, function, suffix, ...) Status (*name)(__VA_ARGS__) = nullptr;
  TIDEMILL_DRIVER_CALLS(TIDEMILL_DECLARE)
#undef TIDEMILL_DECLARE
};

}  // namespace tidemill::device::cuda

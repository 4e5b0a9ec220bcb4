// Holds our declarations of the driver against NVIDIA's cuda.h, of CUDA 12.0. `make ptx-check` compiles this
// file, and a difference is a compile error.
#include <cuda.h>

#include <string_view>
#include <type_traits>

#include "device/cuda/driver_api.h"

namespace tidemill::device::cuda {
namespace {

// We pass an int for each of CUDA's enums, and our own struct for a 2-D copy.
template <typename T>
struct Ours {
  using Type = std::conditional_t<std::is_enum_v<T> && sizeof(T) == sizeof(int), int, T>;
};
template <>
struct Ours<CUstreamCaptureMode*> {
  using Type = int*;
};
template <>
struct Ours<const CUDA_MEMCPY2D*> {
  using Type = const Copy2D*;
};
template <typename... Parameters>
struct Ours<CUresult (*)(Parameters...)> {
  using Type = Status (*)(typename Ours<Parameters>::Type...);
};

// cuda.h renames a function to its versioned symbol with a macro. Later headers have newer versions of some,
// which an older driver lacks.
// NOLINTBEGIN(bugprone-macro-parentheses,bugprone-sizeof-expression)
#define SPELLING(symbol) #symbol
#define CHECK(name, function, suffix, ...)                                                              \
  static_assert(CUDA_VERSION != 12000 || std::string_view(SPELLING_OF(function)) == #function #suffix); \
  static_assert(std::is_same_v<Ours<decltype(&(function))>::Type, decltype(DriverApi::name)>);
#define SPELLING_OF(function) SPELLING(function)
TIDEMILL_DRIVER_CALLS(CHECK)

static_assert(sizeof(CUresult) == sizeof(Status) && sizeof(CUstreamCaptureMode) == sizeof(int));
static_assert(kSuccess == CUDA_SUCCESS && kOutOfMemory == CUDA_ERROR_OUT_OF_MEMORY);
static_assert(kMultiprocessorCount == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
static_assert(kCapabilityMajor == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
static_assert(kCapabilityMinor == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
static_assert(kRelaxedCapture == CU_STREAM_CAPTURE_MODE_RELAXED);
static_assert(kHostMemory == CU_MEMORYTYPE_HOST && kDeviceMemory == CU_MEMORYTYPE_DEVICE);
static_assert(kPortablePinning == CU_MEMHOSTREGISTER_PORTABLE);
static_assert(kNonBlockingStream == CU_STREAM_NON_BLOCKING);
static_assert(kSleepingEvent == CU_EVENT_BLOCKING_SYNC && kUntimedEvent == CU_EVENT_DISABLE_TIMING);

#define SAME_FIELD(ours, theirs)                                             \
  static_assert(offsetof(Copy2D, ours) == offsetof(CUDA_MEMCPY2D, theirs) && \
                sizeof(Copy2D().ours) == sizeof(CUDA_MEMCPY2D::theirs));
#define SAME_SIDE(ours, theirs)               \
  SAME_FIELD(ours.x, theirs##XInBytes)        \
  SAME_FIELD(ours.y, theirs##Y)               \
  SAME_FIELD(ours.memory, theirs##MemoryType) \
  SAME_FIELD(ours.host, theirs##Host)         \
  SAME_FIELD(ours.device, theirs##Device)     \
  SAME_FIELD(ours.array, theirs##Array)       \
  SAME_FIELD(ours.pitch, theirs##Pitch)
SAME_SIDE(from, src)
SAME_SIDE(to, dst)
// NOLINTEND(bugprone-macro-parentheses,bugprone-sizeof-expression)
SAME_FIELD(row_bytes, WidthInBytes)
SAME_FIELD(rows, Height)
static_assert(sizeof(Copy2D) == sizeof(CUDA_MEMCPY2D));

}  // namespace
}  // namespace tidemill::device::cuda

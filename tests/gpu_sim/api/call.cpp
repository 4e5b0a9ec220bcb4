#include "api/call.h"

#include <unistd.h>

#include <cstdio>
#include <utility>

#include "machine/machine.h"
#include "machine/refusal.h"

namespace gpu_sim {

CUresult call(std::string_view function, const std::function<void()>& body) {
  const std::string name(function.substr(0, function.find("_v2")));
  const std::scoped_lock lock(machine().mutex);
  Counters& counters = machine().counters;
  counters.add(name);
  if (gettid() != getpid()) counters.add("off_main_thread." + name);
  try {
    body();
    return CUDA_SUCCESS;
  } catch (const Refusal& refusal) {
    counters.add("refused." + name);
    return refusal.code;
  } catch (const Misuse& misuse) {
    std::fprintf(stderr, "gpu_sim: %s: %s\n", name.c_str(), misuse.reason);
    counters.add("refused." + name);
    counters.add("misuses");
    return misuse.code;
  }
}

const char* describe(CUresult code) {
  static constexpr std::pair<CUresult, const char*> kMessages[] = {
      {CUDA_SUCCESS, "no error"},
      {CUDA_ERROR_INVALID_VALUE, "invalid argument"},
      {CUDA_ERROR_OUT_OF_MEMORY, "out of memory"},
      {CUDA_ERROR_NOT_INITIALIZED, "initialization error"},
      {CUDA_ERROR_NO_DEVICE, "no CUDA-capable device is detected"},
      {CUDA_ERROR_INVALID_DEVICE, "invalid device ordinal"},
      {CUDA_ERROR_INVALID_IMAGE, "device kernel image is invalid"},
      {CUDA_ERROR_INVALID_CONTEXT, "invalid device context"},
      {CUDA_ERROR_NO_BINARY_FOR_GPU, "no kernel image is available for execution on the device"},
      {CUDA_ERROR_INVALID_PTX, "a PTX JIT compilation failed"},
      {CUDA_ERROR_UNSUPPORTED_PTX_VERSION, "the provided PTX was compiled with an unsupported toolchain."},
      {CUDA_ERROR_INVALID_HANDLE, "invalid resource handle"},
      {CUDA_ERROR_NOT_FOUND, "named symbol not found"},
      {CUDA_ERROR_NOT_READY, "device not ready"},
      {CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES, "too many resources requested for launch"},
      {CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED,
       "part or all of the requested memory range is already mapped"},
      {CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED, "pointer does not correspond to a registered memory region"},
      {CUDA_ERROR_NOT_SUPPORTED, "operation not supported"},
  };
  for (const auto& [known, message] : kMessages) {
    if (known == code) return message;
  }
  return nullptr;
}

int exchange_capture_mode(int mode) {
  thread_local int current = CU_STREAM_CAPTURE_MODE_GLOBAL;
  return std::exchange(current, mode);
}

}  // namespace gpu_sim

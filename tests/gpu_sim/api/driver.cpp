// The part of the CUDA driver API that tidemill calls, and the few functions that PyTorch takes from it.
// Every handle and device address must belong to the current context, even where a real driver is lenient.
#include <cuda.h>

#include "api/call.h"
#include "machine/refusal.h"
#include "machine/work.h"

using namespace gpu_sim;

namespace {

CUresult after_init(std::string_view function, const std::function<void()>& body) {
  return call(function, [&] {
    require(machine().initialized, CUDA_ERROR_NOT_INITIALIZED, "cuInit has not been called");
    if (machine().forked_after_initializing) throw Refusal{CUDA_ERROR_NOT_INITIALIZED};
    body();
  });
}

CUresult in_context(std::string_view function, const std::function<void(int device)>& body) {
  return after_init(function, [&] {
    const std::optional<int> device = machine().contexts.current_device();
    require(device.has_value(), CUDA_ERROR_INVALID_CONTEXT, "this thread has no current context");
    body(*device);
  });
}

Stream& own_stream(int device, CUstream handle) {
  Stream& stream = machine().streams.stream(handle, device);
  require(stream.device == device, CUDA_ERROR_INVALID_HANDLE, "the stream belongs to another context");
  return stream;
}

Event& own_event(int device, CUevent handle) {
  Event& event = machine().streams.event(handle);
  require(event.device == device, CUDA_ERROR_INVALID_HANDLE, "the event belongs to another context");
  return event;
}

uint64_t own_memory(int device, CUdeviceptr address) {
  require(is_device_address(address), CUDA_ERROR_INVALID_VALUE, "expected a device address");
  require(device_of(address) == device, CUDA_ERROR_INVALID_VALUE, "the memory belongs to another context");
  return address;
}

uint64_t host_memory(const void* pointer) {
  const auto address = reinterpret_cast<uint64_t>(pointer);
  require(address != 0 && !is_device_address(address), CUDA_ERROR_INVALID_VALUE, "expected a host address");
  return address;
}

uint64_t side_of_copy(int device, CUmemorytype type, const void* host, CUdeviceptr address) {
  if (type == CU_MEMORYTYPE_HOST) return host_memory(host);
  if (type == CU_MEMORYTYPE_UNIFIED && !is_device_address(address)) return address;
  require(type == CU_MEMORYTYPE_DEVICE || type == CU_MEMORYTYPE_UNIFIED, CUDA_ERROR_INVALID_VALUE,
          "unknown memory type");
  return own_memory(device, address);
}

int attribute_of(const GpuModel& gpu, CUdevice_attribute attribute) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
      return gpu.major;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR:
      return gpu.minor;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
      return gpu.multiprocessors;
    default:
      throw Misuse{CUDA_ERROR_NOT_SUPPORTED, "this attribute is not simulated"};
  }
}

}  // namespace

CUresult cuInit(unsigned flags) {
  return call(__func__, [&] {
    require(flags == 0, CUDA_ERROR_INVALID_VALUE, "the flags must be zero");
    machine().initialize();
  });
}

CUresult cuDriverGetVersion(int* version) {
  return call(__func__, [&] { *version = machine().settings.driver_version; });
}

CUresult cuGetErrorString(CUresult code, const char** message) {
  *message = describe(code);
  return *message != nullptr ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

// Devices and contexts.

CUresult cuDeviceGetCount(int* count) {
  return after_init(__func__, [&] { *count = machine().settings.devices; });
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  return after_init(__func__, [&] {
    machine().contexts.check_device(ordinal);
    *device = ordinal;
  });
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  return after_init(__func__, [&] {
    machine().contexts.check_device(device);
    *value = attribute_of(machine().settings.gpu, attribute);
  });
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return after_init(__func__, [&] { *context = machine().contexts.retain(device); });
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  return after_init(__func__, [&] {
    machine().contexts.check_device(device);
    *flags = 0;
    *active = machine().contexts.is_active(device);
  });
}

CUresult cuCtxPushCurrent(CUcontext context) {
  return after_init(__func__, [&] {
    machine().contexts.push(context);
    machine().counters.move_level("pushed_contexts", 1);
  });
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  return after_init(__func__, [&] {
    CUcontext popped = machine().contexts.pop();
    machine().counters.move_level("pushed_contexts", -1);
    if (context != nullptr) *context = popped;
  });
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  return after_init(__func__, [&] { *context = machine().contexts.current(); });
}

CUresult cuCtxSetCurrent(CUcontext context) {
  return after_init(__func__, [&] { machine().contexts.set_current(context); });
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  return after_init(__func__, [&] { *mode = CUstreamCaptureMode(exchange_capture_mode(*mode)); });
}

// Memory.

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
  return in_context(__func__,
                    [&](int device) { *address = machine().memory.allocate(Api::kDriver, device, bytes); });
}

CUresult cuMemFree(CUdeviceptr address) {
  return in_context(__func__, [&](int device) {
    machine().streams.finish_device(device);
    machine().memory.free(own_memory(device, address));
  });
}

CUresult cuMemGetInfo(size_t* free, size_t* total) {
  return in_context(__func__, [&](int device) {
    *free = machine().memory.free_bytes(device);
    *total = machine().settings.gpu.memory_bytes;
  });
}

CUresult cuMemHostRegister(void* host, size_t bytes, unsigned) {
  return in_context(__func__, [&](int) { machine().memory.pin(Api::kDriver, host_memory(host), bytes); });
}

CUresult cuMemHostUnregister(void* host) {
  return in_context(__func__, [&](int) {
    machine().streams.finish_all();
    machine().memory.unpin(host_memory(host));
  });
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream stream) {
  return in_context(__func__, [&](int device) {
    enqueue_copy(Api::kDriver, own_stream(device, stream),
                 {own_memory(device, to), host_memory(from), bytes});
  });
}

CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream stream) {
  return in_context(__func__, [&](int device) {
    enqueue_copy(Api::kDriver, own_stream(device, stream),
                 {host_memory(to), own_memory(device, from), bytes});
  });
}

CUresult cuMemcpy2DAsync(const CUDA_MEMCPY2D* copy, CUstream stream) {
  return in_context(__func__, [&](int device) {
    require(copy->dstPitch >= copy->dstXInBytes + copy->WidthInBytes &&
                copy->srcPitch >= copy->srcXInBytes + copy->WidthInBytes,
            CUDA_ERROR_INVALID_VALUE, "a pitch is less than the width");
    require(copy->dstPitch <= INT32_MAX && copy->srcPitch <= INT32_MAX, CUDA_ERROR_INVALID_VALUE,
            "a pitch is more than the device allows");
    const uint64_t to = side_of_copy(device, copy->dstMemoryType, copy->dstHost, copy->dstDevice) +
                        copy->dstY * copy->dstPitch + copy->dstXInBytes;
    const uint64_t from = side_of_copy(device, copy->srcMemoryType, copy->srcHost, copy->srcDevice) +
                          copy->srcY * copy->srcPitch + copy->srcXInBytes;
    enqueue_copy(Api::kDriver, own_stream(device, stream),
                 {to, from, copy->WidthInBytes, copy->Height, copy->dstPitch, copy->srcPitch});
  });
}

CUresult cuMemsetD8Async(CUdeviceptr address, unsigned char value, size_t bytes, CUstream stream) {
  return in_context(__func__, [&](int device) {
    enqueue_fill(own_stream(device, stream), own_memory(device, address), value, bytes);
  });
}

// Streams and events.

CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
  return in_context(__func__, [&](int device) { *stream = machine().streams.create_stream(device, flags); });
}

CUresult cuStreamDestroy(CUstream stream) {
  return in_context(__func__, [&](int device) {
    own_stream(device, stream);
    machine().streams.destroy_stream(stream);
  });
}

CUresult cuStreamSynchronize(CUstream stream) {
  return in_context(__func__, [&](int device) { own_stream(device, stream).finish(); });
}

// The one call that CUDA documents as taking an event from any context.
CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned) {
  return in_context(__func__, [&](int device) {
    machine().streams.wait(own_stream(device, stream), machine().streams.event(event));
  });
}

CUresult cuEventCreate(CUevent* event, unsigned flags) {
  return in_context(__func__, [&](int device) { *event = machine().streams.create_event(device, flags); });
}

CUresult cuEventDestroy(CUevent event) {
  return in_context(__func__, [&](int device) {
    own_event(device, event);
    machine().streams.destroy_event(event);
  });
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  return in_context(__func__, [&](int device) {
    machine().streams.record(own_event(device, event), own_stream(device, stream));
  });
}

CUresult cuEventSynchronize(CUevent event) {
  return in_context(__func__, [&](int device) { own_event(device, event).finish(); });
}

// CUDA 13's header renames it to _v2, which CUDA 12.0's driver lacks.
#undef cuEventElapsedTime
extern "C" decltype(cuEventElapsedTime_v2) cuEventElapsedTime;

CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
  return in_context(__func__, [&](int device) {
    *milliseconds = milliseconds_between(own_event(device, start), own_event(device, end));
  });
}

// Kernels.

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  return in_context(__func__, [&](int device) {
    *module = machine().modules.load(device, static_cast<const char*>(image));
  });
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  return in_context(__func__, [&](int device) { *function = machine().modules.find(device, module, name); });
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, CUfunction function, int threads,
                                                     size_t dynamic_bytes) {
  return in_context(__func__, [&](int device) {
    *blocks = blocks_per_multiprocessor(machine().settings.gpu, machine().modules.kernel(device, function),
                                        threads, dynamic_bytes);
  });
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned dynamic_bytes,
                        CUstream stream, void** parameters, void** extra) {
  return in_context(__func__, [&](int device) {
    require(dynamic_bytes == 0 && extra == nullptr, CUDA_ERROR_NOT_SUPPORTED,
            "dynamic shared memory and packed parameters are not simulated");
    enqueue_launch(own_stream(device, stream), machine().modules.kernel(device, function),
                   {grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, parameters);
  });
}

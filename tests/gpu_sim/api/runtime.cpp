// The part of the CUDA runtime that PyTorch calls. Being preloaded, these take the place of libcudart's.
#include <cuda_runtime_api.h>

#include <cstdio>
#include <cstdlib>
#include <utility>

#include "api/call.h"
#include "kernel/scheduler.h"
#include "machine/refusal.h"
#include "machine/work.h"

using namespace gpu_sim;

namespace {

thread_local cudaError_t last_error = cudaSuccess;

cudaError_t without_context(std::string_view function, const std::function<void()>& body) {
  // The two APIs give the same numbers to all the errors that are simulated.
  const auto error = cudaError_t(call(function, [&] {
    machine().initialize();
    body();
  }));
  if (error != cudaSuccess && error != cudaErrorNotReady) last_error = error;
  return error;
}

// Unlike the driver, the runtime gives a thread without a context that of device 0.
cudaError_t with_context(std::string_view function, const std::function<void(int device)>& body) {
  return without_context(function, [&] {
    Contexts& contexts = machine().contexts;
    if (!contexts.current_device()) contexts.set_current(contexts.retain(0));
    body(*contexts.current_device());
  });
}

cudaError_t on_stream(std::string_view function, cudaStream_t stream,
                      const std::function<void(Stream&)>& body) {
  return with_context(function, [&](int device) { body(machine().streams.stream(stream, device)); });
}

uint64_t address_of(const void* pointer) {
  return reinterpret_cast<uint64_t>(pointer);
}

Copy checked_copy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  const bool to_device = kind == cudaMemcpyHostToDevice || kind == cudaMemcpyDeviceToDevice;
  const bool from_device = kind == cudaMemcpyDeviceToHost || kind == cudaMemcpyDeviceToDevice;
  require(bytes == 0 || kind == cudaMemcpyDefault ||
              (is_device_address(address_of(to)) == to_device &&
               is_device_address(address_of(from)) == from_device),
          CUDA_ERROR_INVALID_VALUE, "the addresses do not fit the direction");
  return {address_of(to), address_of(from), bytes};
}

void unpin(void* host) {
  machine().streams.finish_all();
  machine().memory.unpin(address_of(host));
}

}  // namespace

cudaError_t cudaGetLastError() {
  return std::exchange(last_error, cudaSuccess);
}

cudaError_t cudaPeekAtLastError() {
  return last_error;
}

const char* cudaGetErrorString(cudaError_t error) {
  const char* message = describe(CUresult(error));
  return message != nullptr ? message : "the simulated GPU lacks a CUDA function that was called";
}

// PyTorch always sees the version that it was built for, so that it still runs beside an old driver.
cudaError_t cudaDriverGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int* version) {
  return cudaDriverGetVersion(version);
}

// Devices.

cudaError_t cudaGetDeviceCount(int* count) {
  *count = 0;
  return without_context(__func__, [&] { *count = machine().settings.devices; });
}

cudaError_t cudaGetDevice(int* device) {
  return without_context(__func__, [&] { *device = machine().contexts.current_device().value_or(0); });
}

cudaError_t cudaSetDevice(int device) {
  return without_context(__func__,
                         [&] { machine().contexts.set_current(machine().contexts.retain(device)); });
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  return without_context(__func__, [&] {
    machine().contexts.check_device(device);
    const GpuModel& gpu = machine().settings.gpu;
    *properties = {};
    std::snprintf(properties->name, sizeof properties->name, "%s", gpu.name);
    properties->uuid.bytes[0] = char(1 + device);
    properties->major = gpu.major;
    properties->minor = gpu.minor;
    properties->multiProcessorCount = gpu.multiprocessors;
    properties->totalGlobalMem = gpu.memory_bytes;
    properties->warpSize = kWarpSize;
    properties->maxThreadsPerBlock = kMostThreads;
    properties->maxThreadsPerMultiProcessor = gpu.threads;
    properties->maxBlocksPerMultiProcessor = gpu.blocks;
    properties->sharedMemPerBlock = 48 << 10;
    properties->sharedMemPerMultiprocessor = gpu.shared_bytes;
  });
}

// PyTorch asks only about optional features and clock rates, and the simulated GPU has neither.
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) {
  return without_context(__func__, [&] { *value = 0; });
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) {
  return without_context(__func__, [&] { *can = 0; });
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  return without_context(__func__, [&] {
    *least = 0;
    *greatest = -5;
  });
}

cudaError_t cudaDeviceSynchronize() {
  return with_context(__func__, [](int device) { machine().streams.finish_device(device); });
}

// Memory.

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  return with_context(__func__, [&](int device) {
    *free = machine().memory.free_bytes(device);
    *total = machine().settings.gpu.memory_bytes;
  });
}

cudaError_t cudaMalloc(void** pointer, size_t bytes) {
  return with_context(__func__, [&](int device) {
    *pointer =
        reinterpret_cast<void*>(bytes != 0 ? machine().memory.allocate(Api::kRuntime, device, bytes) : 0);
  });
}

cudaError_t cudaFree(void* pointer) {
  return with_context(__func__, [&](int) {
    if (pointer == nullptr) return;
    machine().streams.finish_all();
    machine().memory.free(address_of(pointer));
  });
}

cudaError_t cudaHostAlloc(void** host, size_t bytes, unsigned) {
  return with_context(__func__, [&](int) {
    constexpr size_t kPageBytes = 4096;
    std::unique_ptr<void, void (*)(void*)> pages(
        std::aligned_alloc(kPageBytes, (bytes / kPageBytes + 1) * kPageBytes), std::free);
    if (!pages) throw Refusal{CUDA_ERROR_OUT_OF_MEMORY};
    machine().memory.pin(Api::kRuntime, address_of(pages.get()), std::max<size_t>(bytes, 1));
    *host = pages.release();
  });
}

cudaError_t cudaFreeHost(void* host) {
  return with_context(__func__, [&](int) {
    if (host != nullptr) unpin(host);
    std::free(host);
  });
}

cudaError_t cudaHostRegister(void* host, size_t bytes, unsigned) {
  return with_context(__func__, [&](int) { machine().memory.pin(Api::kRuntime, address_of(host), bytes); });
}

cudaError_t cudaHostUnregister(void* host) {
  return with_context(__func__, [&](int) { unpin(host); });
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  return without_context(__func__, [&] {
    const Residence residence = machine().memory.locate(address_of(pointer), 1);
    *attributes = {};
    attributes->type = residence == Residence::kDevice   ? cudaMemoryTypeDevice
                       : residence == Residence::kPinned ? cudaMemoryTypeHost
                                                         : cudaMemoryTypeUnregistered;
    if (residence == Residence::kDevice) attributes->device = device_of(address_of(pointer));
  });
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  return on_stream(__func__, nullptr, [&](Stream& stream) {
    enqueue_copy(Api::kRuntime, stream, checked_copy(to, from, bytes, kind));
    stream.finish();
  });
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t handle) {
  return on_stream(__func__, handle, [&](Stream& stream) {
    enqueue_copy(Api::kRuntime, stream, checked_copy(to, from, bytes, kind));
  });
}

cudaError_t cudaMemsetAsync(void* pointer, int value, size_t bytes, cudaStream_t handle) {
  return on_stream(__func__, handle,
                   [&](Stream& stream) { enqueue_fill(stream, address_of(pointer), value, bytes); });
}

// Streams and events.

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int) {
  return with_context(__func__,
                      [&](int device) { *stream = machine().streams.create_stream(device, flags); });
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  return without_context(__func__, [&] { machine().streams.destroy_stream(stream); });
}

cudaError_t cudaStreamSynchronize(cudaStream_t handle) {
  return on_stream(__func__, handle, [](Stream& stream) { stream.finish(); });
}

cudaError_t cudaStreamQuery(cudaStream_t handle) {
  return on_stream(__func__, handle, [](Stream& stream) {
    if (!stream.poll(stream.queued())) throw Refusal{CUDA_ERROR_NOT_READY};
  });
}

cudaError_t cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t event, unsigned) {
  return on_stream(__func__, handle,
                   [&](Stream& stream) { machine().streams.wait(stream, machine().streams.event(event)); });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  return with_context(__func__, [&](int device) { *event = machine().streams.create_event(device, flags); });
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  return without_context(__func__, [&] { machine().streams.destroy_event(event); });
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t handle) {
  return on_stream(__func__, handle,
                   [&](Stream& stream) { machine().streams.record(machine().streams.event(event), stream); });
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return without_context(__func__, [&] { machine().streams.event(event).finish(); });
}

cudaError_t cudaEventQuery(cudaEvent_t handle) {
  return without_context(__func__, [&] {
    const Event& event = machine().streams.event(handle);
    if (event.stream && !event.stream->poll(event.position)) throw Refusal{CUDA_ERROR_NOT_READY};
  });
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  return without_context(__func__, [&] {
    *milliseconds = milliseconds_between(machine().streams.event(start), machine().streams.event(end));
  });
}

// Graphs are not simulated, so no stream is ever being captured.

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  *mode = cudaStreamCaptureMode(exchange_capture_mode(*mode));
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  *status = cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long*, cudaGraph_t*, const cudaGraphNode_t**,
                                     const cudaGraphEdgeData**, size_t*) {
  return cudaStreamIsCapturing(stream, status);
}

// What nvcc's generated code calls, for which there is no public header. PyTorch's kernels are machine code,
// so they are neither registered nor run.
extern "C" {

void** __cudaRegisterFatBinary(void*) {
  static void* handle;
  return &handle;
}

void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}
void __cudaRegisterVar() {}
void __cudaRegisterFunction() {}

cudaError_t __cudaLaunchKernel() {
  return without_context(__func__, [] {
    throw Misuse{CUDA_ERROR_NO_BINARY_FOR_GPU, "one of PyTorch's own kernels got past the dispatch mode"};
  });
}

}  // extern "C"

// Stands in for nvCOMP's batched zstd, with libzstd. It is a library of its own, libnvcomp.so.6, so that a
// test chooses whether tidemill finds it. It shows that tidemill's side works, and nothing about nvCOMP
// itself.
#include <cuda.h>
#include <zstd.h>

#include <array>
#include <cstdint>

extern "C" uint64_t gpu_sim_backing_offset();

namespace {

struct Options {
  std::array<char, 64> bytes;
};

constexpr int kSuccess = 0;
constexpr int kFailure = 1000;

template <typename T>
T* on_host(T* device_memory) {
  return reinterpret_cast<T*>(reinterpret_cast<uintptr_t>(device_memory) + gpu_sim_backing_offset());
}

// Calls code(index, from, its size, to) for each chunk, after the stream's work. It needs a current context.
template <typename Code>
int run(const void* const* from, const size_t* from_bytes, void* const* to, size_t* written, int* statuses,
        size_t chunks, CUstream stream, const Code& code) {
  if (cuStreamSynchronize(stream) != CUDA_SUCCESS) return kFailure;
  for (size_t i = 0; i < chunks; ++i) {
    const size_t size = code(i, on_host(on_host(from)[i]), on_host(from_bytes)[i], on_host(on_host(to)[i]));
    on_host(written)[i] = size;
    on_host(statuses)[i] = ZSTD_isError(size) != 0 ? kFailure : kSuccess;
  }
  return kSuccess;
}

int temp_size(size_t total, size_t* temp_bytes) {
  *temp_bytes = total;
  return kSuccess;
}

}  // namespace

extern "C" {

int nvcompBatchedZstdCompressGetMaxOutputChunkSize(size_t bytes, Options, size_t* bound) {
  // A library for CUDA 13 fails under an older driver.
  int version = 0;
  if (cuDriverGetVersion(&version) != CUDA_SUCCESS || version < 13000) return kFailure;
  *bound = ZSTD_compressBound(bytes);
  return kSuccess;
}

int nvcompBatchedZstdCompressGetTempSize(size_t, size_t, Options, size_t* temp_bytes, size_t total,
                                         CUstream) {
  return temp_size(total, temp_bytes);
}

int nvcompBatchedZstdDecompressGetTempSize(size_t, size_t, Options, size_t* temp_bytes, size_t total,
                                           CUstream) {
  return temp_size(total, temp_bytes);
}

int nvcompBatchedZstdCompressAsync(const void* const* from, const size_t* from_bytes, size_t, size_t chunks,
                                   void*, size_t, void* const* to, size_t* written, Options, int* statuses,
                                   CUstream stream) {
  return run(from, from_bytes, to, written, statuses, chunks, stream,
             [](size_t, const void* values, size_t size, void* frame) {
               return ZSTD_compress(frame, ZSTD_compressBound(size), values, size, 1);
             });
}

int nvcompBatchedZstdDecompressAsync(const void* const* from, const size_t* from_bytes,
                                     const size_t* to_bytes, size_t* written, size_t chunks, void*, size_t,
                                     void* const* to, Options, int* statuses, CUstream stream) {
  return run(from, from_bytes, to, written, statuses, chunks, stream,
             [&](size_t i, const void* frame, size_t size, void* values) {
               return ZSTD_decompress(values, on_host(to_bytes)[i], frame, size);
             });
}

}  // extern "C"

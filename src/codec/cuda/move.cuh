// Kernel::kGather and Kernel::kPack, for one job and one block. They only move bytes.
#pragma once

#include "codec/cuda/block.cuh"

namespace tidemill::codec::cuda {

__device__ inline void gather_job(const Job& job) {
  if (job.gather == nullptr) return;
  const Gather& gather = *job.gather;
  // A complex element is two values, and is aligned only as one of them is.
  const uint32_t parts = gather.element_bytes / job.grid.width;
  const uint32_t values = job.grid.rows * job.grid.cols;
  with_value_type(job.grid.width, [&](auto type) {
    using T = decltype(type);
    T* to = reinterpret_cast<T*>(job.tile);
#pragma unroll 1
    for (uint32_t i = threadIdx.x; i < values; i += kThreads) {
      to[i] = reinterpret_cast<const T*>(gather.element(i / parts))[i % parts];
    }
  });
}

struct alignas(kPackedGrain) Grain {
  uint32_t words[kPackedGrain / 4];
};

// `offset` is shared memory.
__device__ inline void pack_job(const Job* jobs, uint32_t index, unsigned long long& offset) {
  if (threadIdx.x == 0) offset = 0;
  __syncthreads();
  unsigned long long before = 0;
  for (uint32_t i = threadIdx.x; i < index; i += kThreads) before += jobs[i].packed_bytes();
  if (before != 0) atomicAdd(&offset, before);
  __syncthreads();

  const Job& job = jobs[index];
  const Grain* __restrict__ from = reinterpret_cast<const Grain*>(job.gives_chunk() ? job.chunk : job.copy);
  Grain* __restrict__ to = reinterpret_cast<Grain*>(jobs[0].spare + offset);
  const uint32_t grains = job.packed_bytes() / kPackedGrain;
#pragma unroll 4
  for (uint32_t i = threadIdx.x; i < grains; i += kThreads) to[i] = from[i];
}

}  // namespace tidemill::codec::cuda

// The kernels' entry points. `make ptx` turns this file into kernels.ptx, which is what the build embeds.
#include "codec/cuda/decode.cuh"
#include "codec/cuda/encode.cuh"
#include "codec/cuda/move.cuh"

namespace tidemill::codec::cuda {

extern "C" __global__ void __launch_bounds__(kThreads, 2) gather_kernel(Job* jobs) {
  gather_job(jobs[blockIdx.x]);
}

// Two blocks on each multiprocessor, so that one's serial steps hide behind the other's streams.
extern "C" __global__ void __launch_bounds__(kThreads, 2) encode_kernel(Job* jobs) {
  __shared__ EncodeMemory memory;
  encode_job(jobs[blockIdx.x], memory);
}

extern "C" __global__ void __launch_bounds__(kThreads, 2) adopt_frame_kernel(Job* jobs) {
  __shared__ Totals totals;
  adopt_frame(jobs[blockIdx.x], totals);
}

extern "C" __global__ void __launch_bounds__(kThreads, 2) pack_kernel(Job* jobs) {
  __shared__ unsigned long long offset;
  pack_job(jobs, blockIdx.x, offset);
}

extern "C" __global__ void __launch_bounds__(kThreads, 2) decode_kernel(Job* jobs, bool only_check) {
  __shared__ DecodeMemory memory;
  decode_job(jobs[blockIdx.x], only_check, memory);
}

}  // namespace tidemill::codec::cuda

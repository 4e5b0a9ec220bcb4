// The kernels' twins on the CPU device.
#include "base/dtype.h"
#include "codec/batch/backend.h"
#include "codec/chunk.h"
#include "codec/envelope.h"

namespace tidemill::codec {
namespace {

ChunkShape shape_of(const Job& job) {
  return {job.dtype, job.grid.rows, static_cast<uint32_t>(job.grid.row_bytes() / element_size(job.dtype))};
}

void gather(const Job& job) {
  if (job.gather == nullptr) return;
  const size_t size = job.gather->element_bytes;
  for (uint32_t i = 0; i < job.grid.bytes() / size; ++i)
    std::memcpy(job.tile + i * size, job.gather->element(i), size);
}

void pack(std::span<const Job> jobs) {
  std::byte* to = jobs[0].spare;
  for (const Job& job : jobs) {
    std::copy_n(job.gives_chunk() ? job.chunk : job.copy, job.output_bytes(), to);
    to += job.packed_bytes();
  }
}

struct HostCoders {
  explicit HostCoders(CodecOptions options) : encoder(options) {}

  void encode(Job& job) {
    const ChunkShape shape = shape_of(job);
    if (job.only_checksum) {
      job.checksum = content_checksum(shape, job.tile, job.stride) << 8;
      return;
    }
    copy_rows({job.tile, shape.row_bytes(), shape.rows, job.stride}, job.copy, shape.row_bytes());
    job.chunk_bytes =
        encoder.encode(shape, job.copy, shape.row_bytes(), {job.chunk, shape.bytes() + kMaxChunkOverhead});
    job.checksum = content_checksum({job.chunk, job.chunk_bytes}) << 8;
  }

  void decode(Job& job, std::byte* to, size_t stride) {
    try {
      decoder.decode({job.chunk, job.chunk_bytes}, shape_of(job), to, stride);
      job.intact = true;
    } catch (const Error&) {
      job.intact = false;
    }
  }

  void run(Kernel kernel, std::span<Job> jobs) {
    if (kernel == Kernel::kPack) return pack(jobs);
    for (Job& job : jobs) {
      if (kernel == Kernel::kGather) gather(job);
      if (kernel == Kernel::kEncode) encode(job);
      if (kernel == Kernel::kDecode) decode(job, job.tile, job.stride);
      if (kernel == Kernel::kCheck) decode(job, job.spare, job.grid.row_bytes());
    }
  }

  Encoder encoder;
  Decoder decoder;
};

}  // namespace

Backend cpu_backend(CodecOptions options) {
  Backend backend;
  backend.launch = [coders = std::make_shared<HostCoders>(options)](Kernel kernel, std::span<Job> jobs,
                                                                    device::Stream& stream) {
    stream.synchronize();
    coders->run(kernel, jobs);
  };
  // There is nothing to check the host codec against.
  backend.trust->kernels = Trust::kSound;
  return backend;
}

}  // namespace tidemill::codec

#include "base/dtype.h"
#include "codec/batch/backend.h"
#include "codec/chunk.h"
#include "codec/envelope.h"

namespace tidemill::codec {
namespace {

struct HostCoders {
  explicit HostCoders(CodecOptions options) : encoder(options) {}

  void run(Kernel kernel, Job& job) {
    const size_t row_bytes = job.grid.row_bytes();
    const ChunkShape shape{job.dtype, job.grid.rows,
                           static_cast<uint32_t>(row_bytes / element_size(job.dtype))};
    if (kernel == Kernel::kEncode) {
      copy_rows({job.tile, row_bytes, shape.rows, job.stride}, job.copy, row_bytes);
      job.chunk_bytes =
          encoder.encode(shape, job.copy, row_bytes, {job.chunk, shape.bytes() + kMaxChunkOverhead});
      return;
    }
    const bool to_tile = kernel == Kernel::kDecode;
    try {
      decoder.decode({job.chunk, job.chunk_bytes}, shape, to_tile ? job.tile : job.spare,
                     to_tile ? job.stride : row_bytes);
      job.intact = true;
    } catch (const Error&) {
      job.intact = false;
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
    for (Job& job : jobs) coders->run(kernel, job);
  };
  // There is nothing to check the host codec against.
  backend.trust->checked = true;
  return backend;
}

}  // namespace tidemill::codec

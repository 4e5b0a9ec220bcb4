#include "codec/batch/timing.h"

#include "base/fail.h"
#include "base/stopwatch.h"
#include "codec/batch/batch.h"

namespace tidemill::codec {

KernelTimes time_kernels(device::Device& device, const TensorView& tensor, Bytes scratch,
                         device::Stream& stream) {
  const Backend backend = backend_for(device, {Codec::kAns});
  if (!backend.launch) fail("{} cannot run tidemill's kernels: {}", device.name(), backend.obstacle);
  std::vector<EncodeTask> tasks;
  for (const TileView& tile : view_tiles(tensor, Tiling::choose(tensor.dtype, tensor.shape)))
    tasks.push_back({tile});
  Batch batch(backend, scratch, stream);
  KernelTimes times;
  stream.synchronize();
  for (size_t done = 0; done < tasks.size(); done += batch.size()) {
    const Stopwatch encoding;
    batch.encode(std::span(tasks).subspan(done), {Codec::kAns}, false);
    batch.wait();
    times.encode_seconds += encoding.seconds();
    const Stopwatch decoding;
    batch.check();
    batch.wait();
    times.decode_seconds += decoding.seconds();
    for (const Job& job : batch.jobs()) {
      if (!job.intact) fail("the kernels wrote a chunk that they cannot decode");
      times.stored_bytes += job.chunk_bytes;
    }
  }
  return times;
}

}  // namespace tidemill::codec

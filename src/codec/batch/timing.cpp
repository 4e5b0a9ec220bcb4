#include "codec/batch/timing.h"

#include "base/fail.h"
#include "base/stopwatch.h"
#include "codec/batch/batch.h"

namespace tidemill::codec {

KernelTimes time_kernels(device::Device& device, const TensorView& tensor, Bytes scratch,
                         device::Stream& stream) {
  const Backend backend = backend_for(device, {Codec::kAns});
  if (!backend.launch) fail("this build has no kernels for cuda:{}", device.index());
  const std::vector<TileView> tiles = view_tiles(tensor, Tiling::choose(tensor.dtype, tensor.shape));
  Batch batch(backend, scratch);
  KernelTimes times;
  stream.synchronize();
  for (size_t done = 0; done < tiles.size(); done += batch.jobs().size()) {
    const Stopwatch encoding;
    batch.encode(std::span(tiles).subspan(done), {Codec::kAns}, false, stream);
    times.encode_seconds += encoding.seconds();
    const Stopwatch decoding;
    batch.check(stream);
    times.decode_seconds += decoding.seconds();
    for (const Job& job : batch.jobs()) {
      if (!job.intact) fail("the kernels wrote a chunk that they cannot decode");
      times.stored_bytes += job.chunk_bytes;
    }
  }
  return times;
}

}  // namespace tidemill::codec

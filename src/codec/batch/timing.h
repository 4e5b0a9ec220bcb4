// For the benchmark: how fast a device's kernels are when no bytes cross the link.
#pragma once

#include "codec/batch/backend.h"

namespace tidemill::codec {

struct KernelTimes {
  size_t stored_bytes = 0;
  // Wall time, with the launches and the waits.
  double encode_seconds = 0;
  double decode_seconds = 0;
};

// Encodes the tensor and decodes it into the scratch, checksums on. Throws if a chunk does not come back.
KernelTimes time_kernels(device::Device& device, const TensorView& tensor, Bytes scratch,
                         device::Stream& stream);

}  // namespace tidemill::codec

// Copies a tensor that is not contiguous from a device to the host, without a kernel.
#pragma once

#include "device/device.h"
#include "snapshot/live_tensor.h"

namespace tidemill::snapshot {

// Blocks. The result owns its memory, and has the same order in memory without the gaps. Only the tensor's
// own bytes cross the link.
LiveTensor fetch_strided(const LiveTensor& tensor, device::Stream& stream);

}  // namespace tidemill::snapshot

// A quick test of a GPU's kernels against the host codec, for a driver, compiler or chip that is faulty.
#pragma once

#include "codec/batch/backend.h"

namespace tidemill::codec {

// Whether the kernels write the host's bytes and read them back, and nvCOMP's frames, if any, decode on the
// host. It overwrites `scratch`, which has at least kMinDeviceScratch bytes.
bool passes_self_check(const Backend& backend, Bytes scratch, device::Stream& stream);

}  // namespace tidemill::codec

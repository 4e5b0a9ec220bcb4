// A quick test of a GPU's kernels against the host codec, for a driver, compiler or chip that is faulty.
#pragma once

#include <optional>
#include <string>

#include "codec/batch/backend.h"

namespace tidemill::codec {

// What went wrong, if anything. With Codec::kAns, the kernels must write the host's bytes and read them back.
// With Codec::kZstd, nvCOMP's frames must decode on the host. It overwrites `scratch`, which has at least
// kMinDeviceScratch bytes.
std::optional<std::string> self_check(Codec codec, const Backend& backend, Bytes scratch,
                                      device::Stream& stream);

}  // namespace tidemill::codec

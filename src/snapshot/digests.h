// Hashes of whole tensors in host memory, read where they lie.
#pragma once

#include <span>
#include <vector>

#include "snapshot/request.h"

namespace tidemill::snapshot {

// One for each source, and 0 for those on a device.
std::vector<uint64_t> host_digests(std::span<const Source> sources, size_t threads);

}  // namespace tidemill::snapshot

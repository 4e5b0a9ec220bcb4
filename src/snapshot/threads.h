#pragma once

#include <algorithm>

#include "base/machine.h"

namespace tidemill::snapshot {

// Eight threads outrun any one disk, and their scratch stays within the 64 MiB promised beyond staging.
inline size_t threads_or_default(size_t threads) {
  return threads > 0 ? threads : std::min<size_t>(available_cores(), 8);
}

}  // namespace tidemill::snapshot

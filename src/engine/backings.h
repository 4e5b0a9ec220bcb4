// Ways to present the host state's arrays as tensors. None owns the memory that it is given.
#pragma once

#include <memory>

#include "snapshot/host_tensor.h"

namespace tidemill::engine {

// Elements of one byte.
std::shared_ptr<snapshot::Backing> bytes_at(std::byte* data);
// Float32 elements, from two arrays of halves (base/halves.h).
std::shared_ptr<snapshot::Backing> halves_at(uint16_t* upper, uint16_t* lower);
// The same, from two backings of bytes.
std::shared_ptr<snapshot::Backing> halves_in(std::shared_ptr<snapshot::Backing> upper,
                                             std::shared_ptr<snapshot::Backing> lower);

}  // namespace tidemill::engine

// Identifies tensors by all of their bytes. Checkpoints store the result (docs/layouts.md).
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "tidemill/tensor.h"

namespace tidemill {

// The 128-bit XXH3, in hex, of each text followed by the bytes of its tensor, which is in host memory.
std::string content_hash(const std::vector<std::pair<std::string, TensorView>>& parts);

}  // namespace tidemill

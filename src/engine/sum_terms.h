// Adds up the ranks' gradients in host memory, for a transport that only moves bytes. Any thread may call it.
#pragma once

#include <span>

#include "base/buffer.h"

namespace tidemill::engine {

// Sums equally long arrays in float32 and in the order given, and rounds bfloat16 once, to the nearest even.
void sum_terms(Bytes sum, std::span<const ConstBytes> terms, bool bfloat16);

}  // namespace tidemill::engine

// Checks on element types and shapes that come from a caller or a file.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include "tidemill/tensor.h"

namespace tidemill {

inline constexpr size_t kMaxDimensions = 64;
inline constexpr uint64_t kMaxTensorBytes = uint64_t{1} << 48;

// Empty for a number that this release does not know.
std::optional<DType> dtype_from_code(uint64_t code);

// Empty if a dimension is negative or a limit above is passed.
std::optional<uint64_t> checked_byte_size(DType dtype, std::span<const int64_t> shape);

// Throws where checked_byte_size is empty.
uint64_t byte_size(DType dtype, std::span<const int64_t> shape);

// For messages: "float32[3, 4]".
std::string describe(DType dtype, std::span<const int64_t> shape);

}  // namespace tidemill

#include "base/dtype.h"

#include <algorithm>
#include <array>

#include "base/fail.h"

namespace tidemill {
namespace {

struct Info {
  std::string_view name;
  size_t size;
};

// Indexed by the stored number.
// clang-format off
constexpr auto kInfo = std::to_array<Info>({
    {"bool", 1}, {"uint8", 1}, {"int8", 1}, {"uint16", 2}, {"int16", 2}, {"uint32", 4}, {"int32", 4},
    {"uint64", 8}, {"int64", 8}, {"float16", 2}, {"bfloat16", 2}, {"float32", 4}, {"float64", 8},
    {"complex32", 4}, {"complex64", 8}, {"complex128", 16},
    {"float8_e4m3fn", 1}, {"float8_e4m3fnuz", 1}, {"float8_e5m2", 1}, {"float8_e5m2fnuz", 1},
    {"float8_e8m0fnu", 1}, {"float4_e2m1fn_x2", 1},
    {"bits8", 1}, {"bits16", 2}, {"bits1x8", 1}, {"bits2x4", 1}, {"bits4x2", 1},
    {"uint1", 1}, {"uint2", 1}, {"uint3", 1}, {"uint4", 1}, {"uint5", 1}, {"uint6", 1}, {"uint7", 1},
    {"int1", 1}, {"int2", 1}, {"int3", 1}, {"int4", 1}, {"int5", 1}, {"int6", 1}, {"int7", 1},
    {"bcomplex32", 4}, {"float8_e5m3fnu", 1},
});
// clang-format on

const Info& info(DType dtype) {
  const auto code = static_cast<size_t>(dtype);
  if (code >= kInfo.size()) fail("unknown dtype number {}", code);
  return kInfo[code];
}

}  // namespace

size_t element_size(DType dtype) {
  return info(dtype).size;
}

std::string_view dtype_name(DType dtype) {
  return info(dtype).name;
}

DType dtype_from_name(std::string_view name) {
  for (size_t code = 0; code < kInfo.size(); ++code) {
    if (kInfo[code].name == name) return static_cast<DType>(code);
  }
  fail("dtype {} is not supported", name);
}

std::optional<DType> dtype_from_code(uint64_t code) {
  if (code >= kInfo.size()) return std::nullopt;
  return static_cast<DType>(code);
}

std::optional<uint64_t> checked_byte_size(DType dtype, std::span<const int64_t> shape) {
  if (shape.size() > kMaxDimensions) return std::nullopt;
  // The limit also binds the other dimensions of an empty tensor, so that no product of them overflows.
  uint64_t bytes = element_size(dtype);
  bool empty = false;
  for (const int64_t extent : shape) {
    if (extent < 0 || static_cast<uint64_t>(extent) > kMaxTensorBytes / bytes) return std::nullopt;
    bytes *= std::max<uint64_t>(extent, 1);
    empty |= extent == 0;
  }
  return empty ? 0 : bytes;
}

uint64_t byte_size(DType dtype, std::span<const int64_t> shape) {
  const auto bytes = checked_byte_size(dtype, shape);
  if (!bytes) {
    fail("tensor {} is past the limits: at most {} dimensions, none negative, and 256 TiB",
         describe(dtype, shape), kMaxDimensions);
  }
  return *bytes;
}

std::string describe(DType dtype, std::span<const int64_t> shape) {
  std::string text = std::string(dtype_name(dtype)) + "[";
  for (size_t i = 0; i < shape.size(); ++i) text += (i > 0 ? ", " : "") + std::to_string(shape[i]);
  return text + "]";
}

}  // namespace tidemill

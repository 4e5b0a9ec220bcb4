// How a tensor is described to tidemill: a pointer, an element type, a shape and a device.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>
#include <vector>

namespace tidemill {

// The numbers are stored in files, so they never change.
enum class DType : uint8_t {
  kBool = 0,
  kUInt8 = 1,
  kInt8 = 2,
  kUInt16 = 3,
  kInt16 = 4,
  kUInt32 = 5,
  kInt32 = 6,
  kUInt64 = 7,
  kInt64 = 8,
  kFloat16 = 9,
  kBFloat16 = 10,
  kFloat32 = 11,
  kFloat64 = 12,
  kComplex32 = 13,
  kComplex64 = 14,
  kComplex128 = 15,
  kFloat8E4M3FN = 16,
  kFloat8E4M3FNUZ = 17,
  kFloat8E5M2 = 18,
  kFloat8E5M2FNUZ = 19,
  kFloat8E8M0FNU = 20,
  kFloat4E2M1FNx2 = 21,
  kBits8 = 22,
  kBits16 = 23,
  kBits1x8 = 24,
  kBits2x4 = 25,
  kBits4x2 = 26,
  // 27 to 33 are PyTorch's uint1 to uint7 and 34 to 40 its int1 to int7, each held in one byte.
  kBComplex32 = 41,
  kFloat8E5M3FNU = 42,
};

size_t element_size(DType dtype);
// PyTorch's name without "torch.", such as "bfloat16".
std::string_view dtype_name(DType dtype);
DType dtype_from_name(std::string_view name);

using Shape = std::vector<int64_t>;

// A CUDA device's ordinal, or kHost for ordinary memory.
using DeviceIndex = int;
inline constexpr DeviceIndex kHost = -1;

// Dense, row-major elements that the caller owns.
struct TensorView {
  void* data = nullptr;
  DType dtype = DType::kUInt8;
  Shape shape;
  DeviceIndex device = kHost;
};

}  // namespace tidemill

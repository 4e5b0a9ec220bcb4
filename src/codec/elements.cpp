#include "codec/elements.h"

#include "base/fail.h"
#include "codec/tiling.h"

namespace tidemill::codec {

Grid grid_of(ChunkShape shape) {
  const auto size = static_cast<uint32_t>(element_size(shape.dtype));
  const uint64_t elements = uint64_t{shape.rows} * shape.cols;
  if (elements == 0 || elements > kMaxTileBytes / size) {
    fail("a tile must hold from 1 to {} bytes, not {} by {} elements of {}", kMaxTileBytes, shape.rows,
         shape.cols, dtype_name(shape.dtype));
  }
  const bool complex = shape.dtype == DType::kComplex32 || shape.dtype == DType::kComplex64 ||
                       shape.dtype == DType::kComplex128;
  return complex ? Grid{shape.rows, 2 * shape.cols, size / 2} : Grid{shape.rows, shape.cols, size};
}

FloatLayout float_layout(DType dtype) {
  switch (dtype) {
    case DType::kFloat8E4M3FN:
    case DType::kFloat8E4M3FNUZ:
      return {3, 4};
    case DType::kFloat8E5M2:
    case DType::kFloat8E5M2FNUZ:
      return {2, 5};
    case DType::kFloat8E8M0FNU:
      return {0, 8};
    case DType::kFloat16:
    case DType::kComplex32:
      return {10, 5};
    case DType::kBFloat16:
    case DType::kFloat32:
    case DType::kComplex64:
      return {7, 8};
    case DType::kFloat64:
    case DType::kComplex128:
      return {4, 11};
    default:
      return {0, 0};
  }
}

}  // namespace tidemill::codec

// Lossless compression of one tensor. Every function may be called from any thread.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include "tidemill/tensor.h"

namespace tidemill {

enum class Codec : uint8_t { kAuto, kAns, kZstd, kNone };

// "auto", "ans", "zstd" or "none".
Codec codec_from_name(std::string_view name);

struct CodecOptions {
  Codec codec = Codec::kAuto;
  int zstd_level = 1;
};

// The room that `compress` needs: the tensor's size and under a thousandth more, plus about 200 bytes.
size_t compress_bound(const TensorView& tensor);

// Writes a self-describing blob into `out` and returns its size. The tensor is in host memory and is only
// read. `threads` of 0 means every core; the bytes do not depend on it.
size_t compress(const TensorView& tensor, std::span<std::byte> out, CodecOptions options = {},
                size_t threads = 0);

// The dtype and shape in a blob, with no data. Throws CorruptionError if its header is damaged.
TensorView describe_blob(std::span<const std::byte> blob);

// Fills a host tensor of the blob's dtype and shape. After a CorruptionError it holds unspecified bytes.
void decompress(std::span<const std::byte> blob, const TensorView& tensor, size_t threads = 0);

// As `compress`, but stores each chunk as its difference from `base` where that is smaller. The base is a
// host tensor of the same dtype and shape. If no chunk gains, the blob is the one that `compress` writes.
size_t compress_with_base(const TensorView& tensor, const TensorView& base, std::span<std::byte> out,
                          CodecOptions options = {}, size_t threads = 0);

// As `decompress`, for any blob. Throws an Error that is no CorruptionError if the blob needs another base.
// `tensor` may be `base` itself, which is then updated in place, and holds unspecified bytes after an error.
void decompress_with_base(std::span<const std::byte> blob, const TensorView& base, const TensorView& tensor,
                          size_t threads = 0);

}  // namespace tidemill

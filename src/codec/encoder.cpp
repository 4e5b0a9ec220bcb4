#include <zstd.h>

#include "base/fail.h"
#include "codec/ans_encoder.h"
#include "codec/chunk.h"
#include "codec/elements.h"
#include "codec/envelope.h"

namespace tidemill::codec {
namespace {

bool is_constant(Rows rows, size_t width) {
  if (std::memcmp(rows.data, rows.data + width, rows.row_bytes - width) != 0) return false;
  for (size_t row = 1; row < rows.count; ++row) {
    if (std::memcmp(rows.data, rows.data + row * rows.stride, rows.row_bytes) != 0) return false;
  }
  return true;
}

}  // namespace

struct Encoder::State {
  explicit State(CodecOptions chosen) : options(chosen) {}

  // A frame of the tile in `frame`, if there is one of under `limit` bytes.
  std::optional<size_t> try_zstd(Rows rows, size_t limit) {
    const size_t bytes = rows.row_bytes * rows.count;
    if (rows.count > 1 && rows.stride != rows.row_bytes) {
      copy_rows(rows, packed.reserve(bytes), rows.row_bytes);
      rows.data = packed.data();
    }
    if (!zstd) zstd.reset(ZSTD_createCCtx());
    if (!zstd) fail("cannot allocate zstd's working memory");
    const size_t room = ZSTD_compressBound(bytes);
    const size_t size =
        ZSTD_compressCCtx(zstd.get(), frame.reserve(room), room, rows.data, bytes, options.zstd_level);
    if (ZSTD_isError(size)) fail("zstd failed to compress a chunk: {}", ZSTD_getErrorName(size));
    return size < limit ? std::optional(size) : std::nullopt;
  }

  // Writes the payload, and returns its method and the size of the chunk. Sets `original` to the tile's
  // checksum if that came at no cost.
  std::pair<Method, size_t> write_payload(Grid grid, FloatLayout layout, Rows rows, Bytes out,
                                          std::optional<uint64_t>& original) {
    std::byte* payload = &out[kChunkHeaderBytes];
    const bool automatic = options.codec == Codec::kAuto;
    bool wants_zstd = options.codec == Codec::kZstd || (automatic && always_try_zstd(grid, layout));
    std::optional<size_t> coded;
    if (automatic || options.codec == Codec::kAns) {
      if (is_constant(rows, grid.width)) {
        std::memcpy(payload, rows.data, grid.width);
        return {Method::kConstant, kChunkHeaderBytes + grid.width};
      }
      if (grid.bytes() >= kMinAnsBytes) {
        original = ans.start(grid, layout, rows, out.data());
        coded = ans.encode(out.data());
        wants_zstd = wants_zstd || (automatic && ans.finds_repeats());
      }
    }
    if (wants_zstd) {
      if (const auto size = try_zstd(rows, coded ? *coded - kChunkHeaderBytes : grid.bytes())) {
        std::memcpy(payload, frame.data(), *size);
        return {Method::kZstd, kChunkHeaderBytes + *size};
      }
    }
    if (coded) return {Method::kAns, *coded};
    copy_rows(rows, payload, rows.row_bytes);
    return {Method::kRaw, kChunkHeaderBytes + grid.bytes()};
  }

  CodecOptions options;
  const Kernels& kernels = best_kernels();
  AnsEncoder ans{kernels};
  std::unique_ptr<ZSTD_CCtx, size_t (*)(ZSTD_CCtx*)> zstd{nullptr, ZSTD_freeCCtx};
  Scratch<std::byte> packed;
  Scratch<std::byte> frame;
};

Encoder::Encoder(CodecOptions options) : state_(std::make_unique<State>(options)) {
  check_options(options);
}

Encoder::~Encoder() = default;

size_t Encoder::encode(ChunkShape shape, const std::byte* data, size_t stride, Bytes out) {
  const Grid grid = grid_of(shape);
  if (out.size() < grid.bytes() + kMaxChunkOverhead) {
    fail("encoding {} bytes needs room for {}, not {}", grid.bytes(), grid.bytes() + kMaxChunkOverhead,
         out.size());
  }
  const Rows rows{data, grid.row_bytes(), grid.rows, stride};
  std::optional<uint64_t> original;
  const auto [method, size] = state_->write_payload(grid, float_layout(shape.dtype), rows, out, original);
  seal(out.first(size), method, original ? *original : state_->kernels.digest(rows).checksum);
  return size;
}

}  // namespace tidemill::codec

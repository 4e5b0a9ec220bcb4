#include <zstd.h>

#include "base/fail.h"
#include "codec/ans_decoder.h"
#include "codec/chunk.h"
#include "codec/elements.h"
#include "codec/envelope.h"

namespace tidemill::codec {
namespace {

void fill_rows(ConstBytes value, Grid grid, std::byte* data, size_t stride) {
  std::memcpy(data, value.data(), value.size());
  for (size_t done = value.size(); done < grid.row_bytes(); done *= 2) {
    std::memcpy(data + done, data, std::min(done, grid.row_bytes() - done));
  }
  for (size_t row = 1; row < grid.rows; ++row) std::memcpy(data + row * stride, data, grid.row_bytes());
}

Verdict check_original(ConstBytes chunk, uint64_t original) {
  const bool same = method_word(method_of(chunk), original) == load<uint64_t>(&chunk[8]);
  return same ? Verdict::kIntact : Verdict::kOriginalMismatch;
}

}  // namespace

struct Decoder::State {
  bool read_zstd(ConstBytes frame, Grid grid, std::byte* data, size_t stride) {
    // The library would also take skippable frames and those of its early versions, which nvCOMP does not.
    if (frame.size() < 4 || load<uint32_t>(frame.data()) != ZSTD_MAGICNUMBER) return false;
    if (ZSTD_findFrameCompressedSize(frame.data(), frame.size()) != frame.size()) return false;
    if (!zstd) zstd.reset(ZSTD_createDCtx());
    if (!zstd) fail("cannot allocate zstd's working memory");
    const bool direct = grid.rows == 1 || stride == grid.row_bytes();
    std::byte* to = direct ? data : packed.reserve(grid.bytes());
    if (ZSTD_decompressDCtx(zstd.get(), to, grid.bytes(), frame.data(), frame.size()) != grid.bytes())
      return false;
    if (!direct) copy_rows({to, grid.row_bytes(), grid.rows, grid.row_bytes()}, data, stride);
    return true;
  }

  Verdict decode(ConstBytes chunk, Grid grid, std::byte* data, size_t stride) {
    const Method method = method_of(chunk);
    if (checksum(chunk.subspan(8)) != chunk_checksum(chunk)) return Verdict::kStoredMismatch;
    const ConstBytes payload = chunk.subspan(kChunkHeaderBytes);
    switch (method) {
      case Method::kRaw:
        if (payload.size() != grid.bytes()) return Verdict::kMalformed;
        copy_rows({payload.data(), grid.row_bytes(), grid.rows, grid.row_bytes()}, data, stride);
        break;
      case Method::kConstant:
        if (payload.size() != grid.width) return Verdict::kMalformed;
        fill_rows(payload, grid, data, stride);
        break;
      case Method::kZstd:
        if (!read_zstd(payload, grid, data, stride)) return Verdict::kMalformed;
        break;
      case Method::kAns: {
        const std::optional<uint64_t> original = ans.decode(chunk, grid, data, stride);
        return original ? check_original(chunk, *original) : Verdict::kMalformed;
      }
      default:
        return Verdict::kUnknownMethod;
    }
    return check_original(chunk, kernels.digest({data, grid.row_bytes(), grid.rows, stride}).checksum);
  }

  const Kernels& kernels = best_kernels();
  AnsDecoder ans{kernels};
  std::unique_ptr<ZSTD_DCtx, size_t (*)(ZSTD_DCtx*)> zstd{nullptr, ZSTD_freeDCtx};
  Scratch<std::byte> packed;
};

Decoder::Decoder() : state_(std::make_unique<State>()) {}

Decoder::~Decoder() = default;

void Decoder::decode(ConstBytes chunk, ChunkShape shape, std::byte* data, size_t stride) {
  require(state_->decode(chunk, grid_of(shape), data, stride), chunk);
}

}  // namespace tidemill::codec

#include "codec/batch/self_check.h"

#include <algorithm>
#include <array>

#include "codec/batch/batch.h"
#include "codec/batch/transfer.h"
#include "codec/elements.h"
#include "codec/kernels.h"

namespace tidemill::codec {
namespace {

// Every width; several streams; rows that are and are not whole words; and a tile that stays raw.
constexpr std::array<ChunkShape, 5> kShapes{{{DType::kBFloat16, 67, 601},
                                             {DType::kFloat32, 40, 128},
                                             {DType::kFloat8E4M3FN, 20, 256},
                                             {DType::kFloat64, 20, 64},
                                             {DType::kFloat32, 1, 7}}};
constexpr size_t kTileRoom = size_t{96} << 10;

// Magnitudes that follow row and column, with a row of zeros, scattered zeros and outliers.
void fill(ChunkShape shape, std::byte* to) {
  const Grid grid = grid_of(shape);
  const FloatLayout layout = float_layout(shape.dtype);
  const uint32_t shift = layout.exponent_shift + 16 * (grid.limbs() - 1);
  for (uint32_t i = 0; i < grid.rows * grid.cols; ++i) {
    const uint32_t row = i / grid.cols;
    const uint64_t noise = checksum_term(grid.width, i);
    const uint64_t exponent = 1 + row % 5 + i % grid.cols % 7 + (noise >> 40 & 1);
    uint64_t value = i % 997 == 1 ? noise : exponent << shift | noise % (uint64_t{1} << shift);
    if (row == 3 || i % 499 == 2) value = 0;
    std::memcpy(to + i * grid.width, &value, grid.width);
  }
}

bool decodes_to(ConstBytes chunk, ChunkShape shape, ConstBytes original) {
  std::vector<std::byte> decoded(shape.bytes());
  try {
    Decoder().decode(chunk, shape, decoded.data(), shape.row_bytes());
  } catch (const Error&) {
    return false;
  }
  return std::equal(decoded.begin(), decoded.end(), original.begin());
}

bool round_trips(Codec codec, const Backend& backend, Bytes scratch, device::Stream& stream) {
  std::vector<std::byte> original(kShapes.size() * kTileRoom);
  std::vector<TileView> tiles;
  std::vector<std::vector<std::byte>> expected;
  Encoder encoder({codec});
  for (const ChunkShape shape : kShapes) {
    const size_t at = tiles.size() * kTileRoom;
    fill(shape, &original[at]);
    tiles.push_back({shape, &scratch[at], shape.row_bytes()});
    auto& chunk = expected.emplace_back(shape.bytes() + kMaxChunkOverhead);
    chunk.resize(encoder.encode(shape, &original[at], shape.row_bytes(), chunk));
  }
  send(original, scratch.data(), stream);

  Batch batch(backend, scratch.subspan(original.size()));
  batch.encode(tiles, {codec}, false, stream);
  for (size_t i = 0; i < batch.jobs().size(); ++i) {
    const Job& job = batch.jobs()[i];
    std::vector<std::byte> chunk(std::min<size_t>(job.chunk_bytes, job.grid.bytes() + kMaxChunkOverhead));
    fetch(job.chunk, chunk, stream);
    const bool right = codec == Codec::kZstd
                           ? decodes_to(chunk, kShapes[i], ConstBytes(original).subspan(i * kTileRoom))
                           : chunk == expected[i];
    if (!right) return false;
  }

  std::vector<std::byte> restored(original.size());
  send(restored, scratch.data(), stream);
  batch.decode(std::vector<ConstBytes>(expected.begin(), expected.end()), tiles, stream);
  fetch(scratch.data(), restored, stream);
  for (size_t i = 0; i < batch.jobs().size(); ++i) {
    const Job& job = batch.jobs()[i];
    if (job.wants_zstd) continue;
    if (!job.intact || std::memcmp(&restored[i * kTileRoom], &original[i * kTileRoom], kTileRoom) != 0)
      return false;
  }
  return true;
}

}  // namespace

bool passes_self_check(const Backend& backend, Bytes scratch, device::Stream& stream) {
  return round_trips(Codec::kAns, backend, scratch, stream) &&
         (backend.nvcomp == nullptr || round_trips(Codec::kZstd, backend, scratch, stream));
}

}  // namespace tidemill::codec

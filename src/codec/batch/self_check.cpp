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

using Chunk = std::vector<std::byte>;

// The tiles in the device's scratch, and the host's chunks of them.
class Trial {
 public:
  Trial(Codec codec, const Backend& backend, Bytes scratch, device::Stream& stream)
      : codec_(codec),
        stream_(stream),
        values_(scratch.data()),
        batch_(backend, scratch.subspan(original_.size()), stream) {
    Encoder encoder({codec});
    for (const ChunkShape shape : kShapes) {
      const size_t at = tiles_.size() * kTileRoom;
      fill(shape, &original_[at]);
      tiles_.push_back({shape, values_ + at, shape.row_bytes()});
      Chunk& chunk = expected_.emplace_back(shape.bytes() + kMaxChunkOverhead);
      chunk.resize(encoder.encode(shape, &original_[at], shape.row_bytes(), chunk));
    }
  }
  // An error may leave copies queued.
  ~Trial() { drain(stream_); }

  bool encodes() {
    send(original_, values_, stream_);
    std::vector<EncodeTask> tasks;
    tasks.reserve(tiles_.size());
    for (const TileView& tile : tiles_) tasks.push_back({tile});
    // One tile is read as if it were not contiguous.
    const auto [dtype, rows, cols] = kShapes[1];
    tasks[1].gather = {tiles_[1].data, 0,        cols, cols, uint32_t(element_size(dtype)), 2,
                       {rows, cols},   {cols, 1}};
    batch_.encode(tasks, {codec_}, false);
    batch_.wait();

    const std::byte* packed = batch_.outputs().data();
    for (size_t i = 0; i < batch_.size(); ++i) {
      const Job& job = batch_.jobs()[i];
      if (job.output_bytes() > job.grid.bytes() + kMaxChunkOverhead) return false;
      Chunk chunk(job.output_bytes());
      fetch(std::exchange(packed, packed + job.packed_bytes()), chunk, stream_);
      // nvCOMP leaves a tile to the host if it lacks room.
      const bool right =
          codec_ == Codec::kAns
              ? chunk == expected_[i]
              : job.wants_zstd || decodes_to(chunk, kShapes[i], ConstBytes(original_).subspan(i * kTileRoom));
      if (!right || job.checksum >> 8 != content_checksum(expected_[i])) return false;
    }
    return true;
  }

  bool decodes() {
    Chunk restored(original_.size());
    send(restored, values_, stream_);
    batch_.decode(std::vector<ConstBytes>(expected_.begin(), expected_.end()), tiles_);
    batch_.wait();
    fetch(values_, restored, stream_);
    for (size_t i = 0; i < batch_.size(); ++i) {
      const Job& job = batch_.jobs()[i];
      if (job.wants_zstd) continue;
      if (!job.intact || std::memcmp(&restored[i * kTileRoom], &original_[i * kTileRoom], kTileRoom) != 0)
        return false;
    }
    return true;
  }

 private:
  const Codec codec_;
  device::Stream& stream_;
  std::byte* const values_;
  Chunk original_ = Chunk(kShapes.size() * kTileRoom);
  std::vector<TileView> tiles_;
  std::vector<Chunk> expected_;
  Batch batch_;
};

}  // namespace

std::optional<std::string> self_check(Codec codec, const Backend& backend, Bytes scratch,
                                      device::Stream& stream) {
  try {
    Trial trial(codec, backend, scratch, stream);
    if (!trial.encodes()) return "it encodes other bytes than the host";
    if (!trial.decodes()) return "it decodes other bytes than the host";
    return std::nullopt;
  } catch (const device::OutOfMemory&) {
    throw;
  } catch (const Error& error) {
    return error.what();
  }
}

}  // namespace tidemill::codec

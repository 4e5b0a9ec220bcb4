// An archive holds a file as consecutive tensors, and streams it in batches: runs of tiles that together
// cover one unbroken range of the file. "Archives" in docs/format.md specifies the rules.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "store/index.h"

namespace tidemill::archive {

// A band is one row of tiles. Tiles that are neither whole rows nor one row high make an unbroken range only
// as a whole band, so no archive has such a band larger than this.
inline constexpr uint64_t kMaxBandBytes = uint64_t{16} << 20;

// Given the original bytes done since the last call. Runs on any thread, one at a time, and may throw.
using Progress = std::function<void(uint64_t)>;

// The codec's own choice, with flatter tiles where a band would pass the limit.
codec::Tiling choose_tiling(DType dtype, const Shape& shape);

struct PlacedTile {
  size_t entry = 0;
  uint64_t index = 0;
  codec::ChunkShape shape;
  size_t start = 0;  // From the start of its batch.
  size_t stride = 0;
};

struct Batch {
  uint64_t offset = 0;
  size_t bytes = 0;
  std::vector<PlacedTile> tiles;
};

// Covers the file in order. Throws CorruptionError for a band past the limit.
std::vector<Batch> plan_batches(std::span<const store::TensorEntry> entries);

// Runs `work` on several batches at once, and after each its `finish`, one at a time and in order.
using Step = std::function<void(const Batch&, size_t worker)>;
void run_in_order(std::span<const Batch> batches, size_t threads, const Step& work, const Step& finish);

// One more than computes at once, so that the cores stay busy while a thread reads or writes.
size_t archive_threads(size_t requested);

}  // namespace tidemill::archive

// A tensor in the caller's memory, however it is laid out, read and written as row-major elements.
#pragma once

#include <cstdint>
#include <functional>
#include <span>

#include "codec/batch/task.h"
#include "codec/tiling.h"
#include "snapshot/host_tensor.h"

namespace tidemill::snapshot {

struct LiveTensor : HostTensor {
  // In elements, none negative. Empty if dense. On a device, there are at most codec::kMaxGatherDims.
  Shape strides;

  bool on_device() const { return view.device != kHost; }
  bool dense() const { return strides.empty() && !backing; }
  // That many elements on from the first, in memory.
  std::byte* address(uint64_t element) const;

  codec::Tiling tiling() const { return codec::Tiling::choose(view.dtype, view.shape); }
  // Device tensors only: where a tile lies.
  codec::EncodeTask task(const codec::Tiling& tiling, uint32_t index) const;

  // Host tensors only. The buffers are aligned for the element type.
  void read(uint64_t start, uint64_t count, std::byte* out) const;
  void write(uint64_t start, uint64_t count, const std::byte* in) const;
  void read_tile(const codec::Tiling& tiling, const codec::Tile& tile, std::byte* out) const;
};

// Runs `write`, and flushes those backings that are not null, even if it throws. The first error is rethrown.
void write_and_flush(std::span<Backing* const> backings, const std::function<void()>& write);

// Which elements are sampled to notice a write that goes around the fence: evenly spaced, from the first.
// On a device they are evenly spaced in memory, so that one copy fetches them.
struct SamplePoints {
  static constexpr size_t kMaxCount = 32;
  static constexpr size_t kMaxBytes = kMaxCount * 16;

  explicit SamplePoints(const LiveTensor& tensor);

  uint64_t count;
  uint64_t spacing;
};

// A hash of a host tensor's sample.
uint64_t sample(const LiveTensor& tensor);

// A tensor's digest is the sum of these over its tiles, so that they may be taken in any order.
uint64_t digest_term(uint64_t content_checksum, uint32_t tile);

}  // namespace tidemill::snapshot

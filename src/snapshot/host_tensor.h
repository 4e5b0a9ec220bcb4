// A tensor in the Engine's host state, as checkpoints read it and restore it in place.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "snapshot/region.h"
#include "tidemill/tensor.h"

namespace tidemill::snapshot {

// The values of a tensor that is not one array in memory, as runs of row-major elements. Several threads may
// read at once, or write runs that do not overlap. The buffers are aligned for the element type.
class Backing {
 public:
  virtual ~Backing() = default;
  virtual void read(uint64_t start, uint64_t count, std::byte* out) const = 0;
  virtual void write(uint64_t start, uint64_t count, const std::byte* in) = 0;
  // Follows the last write, or a failed one. Until then, reads may give the old values.
  virtual void flush() {}

  // A snapshot keeps the present values readable through later updates, which may have to wait until it is
  // dropped. A save takes one instead of copying the tensor into the staging pool.
  virtual bool has_snapshots() const { return false; }
  virtual std::shared_ptr<Backing> snapshot() const { return nullptr; }
};

// Where one rank's rows lie in a tensor that is divided among several.
struct Division {
  Shape whole_shape;
  Shape offset;
  // The global ranks that hold the whole between them.
  std::vector<int> ranks;
};

struct HostTensor {
  TensorView view;
  // If set, this has the values, and view.data is null.
  std::shared_ptr<Backing> backing;
  // If set, saves read the tensor lazily under this region; otherwise they copy it at once.
  std::shared_ptr<Region> region;
  // Keeps the memory alive.
  std::shared_ptr<void> owner;
  // If set, `view` is only this rank's rows.
  std::optional<Division> division = {};
};

}  // namespace tidemill::snapshot

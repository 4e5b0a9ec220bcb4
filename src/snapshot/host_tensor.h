// A tensor in the Engine's host state, as checkpoints read it and restore it in place.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "snapshot/region.h"
#include "tidemill/tensor.h"

namespace tidemill::snapshot {

struct HostTensor {
  TensorView view;
  // If set, the tensor is float32 held as two planes: view.data has the upper halves and this the lower.
  uint16_t* lower = nullptr;
  // If set, saves read the tensor lazily under this region; otherwise they copy it at once.
  std::shared_ptr<Region> region;
  // Keeps the memory alive.
  std::shared_ptr<void> owner;
};

}  // namespace tidemill::snapshot

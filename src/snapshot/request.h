// What a caller asks to have saved.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "device/device.h"
#include "snapshot/live_tensor.h"

namespace tidemill::snapshot {

// This rank's part of a tensor that several ranks hold.
struct Shard {
  Shape global_shape;
  Shape offset;
  // If not, this is a replica that another rank stores, and is read only to be compared with that one.
  bool store = true;
};

struct Source {
  std::string name;
  LiveTensor tensor;
  // Read in the background until the fence, instead of before `save` returns. A tensor with a Region is
  // fenced by that instead.
  bool lazy = false;
  std::optional<Shard> shard;

  bool stored() const { return !shard || shard->store; }
};

struct Request {
  std::string metadata;
  std::vector<Source> sources;
  // For each device, the stream on which the caller last wrote the tensors. The default stream if absent.
  std::map<DeviceIndex, uintptr_t> streams;
  // Called at most once, on any thread, after the lazy tensors are read and before the fence returns. It
  // gives the name of one that was written to meanwhile, or "".
  std::function<std::string()> find_changed;

  // Leaves only the tensors with a Region to be read after `save` returns.
  void make_eager() {
    for (Source& source : sources) source.lazy = false;
    find_changed = nullptr;
  }
};

// Gives the device that an index names. Tests put the CPU device behind an index.
using OpenDevice = std::function<std::shared_ptr<device::Device>(DeviceIndex)>;

}  // namespace tidemill::snapshot

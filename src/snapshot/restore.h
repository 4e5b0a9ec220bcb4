// Streams stored tensors into memory that already exists, reading only the chunks that it needs.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "snapshot/request.h"
#include "store/reader.h"

namespace tidemill::snapshot {

struct Target {
  std::string name;
  LiveTensor tensor;
  // Where `tensor` lies in the stored one. Empty if it is the whole.
  std::optional<Shape> offset;
};

struct RestoreRequest {
  // Whose names these are.
  size_t rank = 0;
  std::vector<Target> targets;
  // For each device, the stream on which the caller last used the tensors. The default stream if absent.
  std::map<DeviceIndex, uintptr_t> streams;
};

struct RestoreOptions {
  size_t threads = 0;
  OpenDevice open_device = device::open_cuda;
};

// Names, dtypes and shapes are checked before anything is written. If a chunk then proves damaged, this
// throws CorruptionError and the targets are partly overwritten. Returns warnings.
std::vector<std::string> restore(store::Reader& reader, const RestoreRequest& request,
                                 const RestoreOptions& options = {});

// Decodes every chunk of one rank's file, with those that it needs of its bases, and returns a message for
// each tensor that is damaged. `progress` is given stored bytes as they are done, on any thread.
std::vector<std::string> verify(store::Reader& reader, size_t rank,
                                const std::function<void(uint64_t)>& progress = nullptr);

}  // namespace tidemill::snapshot

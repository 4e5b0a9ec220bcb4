// From the public API's named tensors to the snapshot engine's requests.
#pragma once

#include "snapshot/restore.h"
#include "tidemill/file.h"

namespace tidemill::snapshot {

inline LiveTensor live(const TensorView& view) {
  LiveTensor tensor;
  tensor.view = view;
  return tensor;
}

inline Request lazy_request(const Tensors& tensors) {
  Request request;
  for (const auto& [name, view] : tensors) request.sources.push_back({name, live(view), true, std::nullopt});
  return request;
}

inline RestoreRequest restore_request(const Tensors& tensors) {
  RestoreRequest request;
  for (const auto& [name, view] : tensors) request.targets.push_back({name, live(view), std::nullopt});
  return request;
}

}  // namespace tidemill::snapshot

// Copies between the host state and plain arrays of the same dtype and shape, for loading and exporting.
#pragma once

#include "snapshot/host_tensor.h"

namespace tidemill::engine {

// Reads the value after the updates queued so far, as a checkpoint would.
void read_host_tensor(const snapshot::HostTensor& from, const TensorView& to);

// The caller has made sure that nothing else reads or writes the tensor (Optimizer::begin_overwrite).
void write_host_tensor(const snapshot::HostTensor& to, const TensorView& from);

// Sets the elements from `first` on to zero, on the same condition.
void clear_host_tensor(const snapshot::HostTensor& tensor, size_t first);

}  // namespace tidemill::engine

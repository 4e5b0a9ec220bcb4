// Storage and Group, implemented by Python objects (fsspec, torch.distributed). The core's threads take the
// GIL for each call.
#pragma once

#include <memory>

#include "bindings.h"
#include "store/sink.h"
#include "store/storage.h"

namespace tidemill::bindings {

std::shared_ptr<store::Storage> object_storage(nb::object implementation);
std::shared_ptr<store::Group> python_group(const nb::object& implementation);

}  // namespace tidemill::bindings

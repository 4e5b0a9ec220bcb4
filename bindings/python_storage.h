// Storage and Group, implemented by Python objects (fsspec, torch.distributed). The core's threads take the
// GIL for each call.
#pragma once

#include <functional>
#include <memory>

#include "bindings.h"
#include "store/sink.h"
#include "store/storage.h"

namespace tidemill::bindings {

std::shared_ptr<store::Storage> object_storage(nb::object implementation);
std::shared_ptr<store::Group> python_group(const nb::object& implementation);

// Calls a Python function for a string, never on the calling thread. That may be the main thread, where
// Python would run pending signal handlers: inside the core's locks, and with their exceptions taken for the
// save's.
std::function<std::string()> python_check(nb::object function);

// Calls a Python function from a text to a list of them. For the core's own threads.
std::function<std::vector<std::string>(const std::string&)> python_names(nb::object function);

}  // namespace tidemill::bindings

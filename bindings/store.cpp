#include "bindings.h"

namespace tidemill::bindings {

void bind_store(nb::module_& /*module*/) {}

}  // namespace tidemill::bindings

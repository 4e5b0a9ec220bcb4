#include "bindings.h"

namespace tidemill::bindings {

void bind_codec(nb::module_& /*module*/) {}

}  // namespace tidemill::bindings

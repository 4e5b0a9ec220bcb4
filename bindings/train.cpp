#include "bindings.h"

namespace tidemill::bindings {

void bind_train(nb::module_& /*module*/) {}

}  // namespace tidemill::bindings

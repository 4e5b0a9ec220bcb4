#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "snapshot/host_tensor.h"

namespace tidemill::bindings {

using snapshot::HostTensor;

void bind_snapshot(nb::module_& module) {
  nb::class_<HostTensor>(module, "HostTensor",
                         "A tensor in an Engine's host state, saved and restored in place.")
      .def_prop_ro("dtype", [](const HostTensor& self) { return dtype_name(self.view.dtype); })
      .def_prop_ro("shape", [](const HostTensor& self) { return self.view.shape; });
}

}  // namespace tidemill::bindings

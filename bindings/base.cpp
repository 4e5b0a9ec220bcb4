#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "base/content_hash.h"
#include "base/machine.h"
#include "bindings.h"
#include "tidemill/error.h"
#include "tidemill/tensor.h"

namespace tidemill::bindings {

using namespace nb::literals;

void bind_base(nb::module_& module) {
  const nb::exception<Error> error(module, "Error");
  const nb::exception<CorruptionError> corruption(module, "CorruptionError", error);

  nb::class_<TensorView>(module, "TensorView", "Dense memory that the caller keeps alive.")
      .def(
          "__init__",
          [](TensorView* self, uintptr_t address, std::string_view dtype, Shape shape, DeviceIndex device) {
            new (self) TensorView{reinterpret_cast<void*>(address), dtype_from_name(dtype), std::move(shape),
                                  device};
          },
          "address"_a, "dtype"_a, "shape"_a, "device"_a = kHost);

  module.def("content_hash", &content_hash, ReleaseGil());
  module.def("available_cores", [] { return available_cores(); });
  module.def("available_memory", [] { return available_memory(); });
}

}  // namespace tidemill::bindings

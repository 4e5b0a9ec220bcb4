// The parts of the extension module, one for each layer of the core. They hold no logic, and release the
// GIL around all work.
#pragma once

#include <nanobind/nanobind.h>

namespace tidemill::bindings {

namespace nb = nanobind;
using ReleaseGil = nb::call_guard<nb::gil_scoped_release>;

void bind_base(nb::module_& module);

void bind_codec(nb::module_& module);

void bind_store(nb::module_& module);

void bind_snapshot(nb::module_& module);

void bind_rewrite(nb::module_& module);

void bind_mirror(nb::module_& module);

void bind_archive(nb::module_& module);

void bind_engine(nb::module_& module);

}  // namespace tidemill::bindings

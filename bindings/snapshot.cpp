#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>
#include <unistd.h>

#include <cstdio>

#include "base/dtype.h"
#include "base/fail.h"
#include "base/termination.h"
#include "bindings.h"
#include "engine/host_access.h"
#include "handles.h"
#include "offload/state_file.h"
#include "python_storage.h"
#include "snapshot/restore.h"
#include "snapshot/snapshotter.h"

namespace tidemill::bindings {

using namespace nb::literals;
using namespace snapshot;

namespace {

LiveTensor live(uintptr_t address, std::string_view dtype, Shape shape, Shape strides, DeviceIndex device) {
  LiveTensor tensor;
  tensor.view = {reinterpret_cast<void*>(address), dtype_from_name(dtype), std::move(shape), device};
  tensor.strides = std::move(strides);
  return tensor;
}

size_t elements_in(const Shape& shape) {
  return byte_size(DType::kUInt8, shape);
}

// No box can say that a rank lacks a scalar, so such a rank leaves the tensor to the others.
bool holds_nothing_of_a_whole(const HostTensor& tensor) {
  return tensor.division && elements_in(tensor.view.shape) == 0 &&
         elements_in(tensor.division->whole_shape) > 0;
}

HostTensor as_rows(HostTensor room, Shape shape, Division division) {
  if (elements_in(shape) > elements_in(room.view.shape)) {
    fail("{} does not fit in {}", describe(room.view.dtype, shape),
         describe(room.view.dtype, room.view.shape));
  }
  room.view.shape = std::move(shape);
  room.division = std::move(division);
  return room;
}

void bind_host_tensor(nb::module_& module) {
  using Self = const HostTensor&;
  nb::class_<HostTensor>(module, "HostTensor",
                         "A tensor in an Engine's host state, saved and restored in place.")
      .def_prop_ro("dtype", [](Self self) { return dtype_name(self.view.dtype); })
      .def_prop_ro("shape", [](Self self) { return self.view.shape; })
      .def_prop_ro("whole_shape",
                   [](Self self) { return self.division ? self.division->whole_shape : self.view.shape; })
      .def_prop_ro(
          "offset",
          [](Self self) { return self.division ? self.division->offset : Shape(self.view.shape.size()); })
      .def_prop_ro(
          "ranks", [](Self self) { return self.division ? self.division->ranks : std::vector<int>(); },
          "The global ranks among which the whole is divided. Empty if this is the whole.")
      .def(
          "as_rows",
          [](Self self, Shape shape, Shape whole_shape, Shape offset, std::vector<int> ranks) {
            return as_rows(self, std::move(shape),
                           {std::move(whole_shape), std::move(offset), std::move(ranks)});
          },
          "shape"_a, "whole_shape"_a, "offset"_a, "ranks"_a,
          "Its first elements, as this rank's rows of a larger tensor.")
      .def("clear_from", &engine::clear_host_tensor, "first"_a, ReleaseGil())
      .def("__reduce__", [](Self /*self*/) -> nb::tuple {
        throw nb::type_error(
            "cannot pickle or copy an Engine's state_dict(), which refers to the Engine's memory; save it "
            "with a "
            "tidemill.Checkpointer, and give that the Engine's group= if it has one");
      });
}

// Pending saves need the GIL to finish.
struct PythonSnapshotter : Snapshotter {
  using Snapshotter::Snapshotter;
  ~PythonSnapshotter() {
    const nb::gil_scoped_release released;
    wait();
  }
};

void bind_requests(nb::module_& module) {
  nb::class_<Request>(module, "Request", "What to save. A save uses it up.")
      .def(nb::init<>())
      .def_rw("metadata", &Request::metadata)
      .def_rw("streams", &Request::streams)
      .def("make_eager", &Request::make_eager)
      .def("watch",
           [](Request& self, nb::object check) { self.find_changed = python_check(std::move(check)); })
      .def("add",
           [](Request& self, std::string name, uintptr_t address, std::string_view dtype, Shape shape,
              Shape strides, DeviceIndex device, bool lazy) {
             self.sources.push_back({std::move(name),
                                     live(address, dtype, std::move(shape), std::move(strides), device),
                                     lazy,
                                     {}});
           })
      .def("add_host",
           [](Request& self, std::string name, const HostTensor& tensor) {
             if (holds_nothing_of_a_whole(tensor)) return;
             std::optional<Shard> shard;
             if (tensor.division) shard = {tensor.division->whole_shape, tensor.division->offset};
             self.sources.push_back({std::move(name), {tensor, {}}, false, std::move(shard)});
           })
      .def(
          "share_last",
          [](Request& self, Shape global_shape, Shape offset, bool store) {
            self.sources.at(self.sources.size() - 1).shard = {std::move(global_shape), std::move(offset),
                                                              store};
          },
          "global_shape"_a, "offset"_a, "store"_a);

  nb::class_<RestoreRequest>(module, "RestoreRequest")
      .def(nb::init<>())
      .def_rw("rank", &RestoreRequest::rank)
      .def_rw("streams", &RestoreRequest::streams)
      .def(
          "add",
          [](RestoreRequest& self, std::string name, uintptr_t address, std::string_view dtype, Shape shape,
             Shape strides, DeviceIndex device, std::optional<Shape> offset) {
            self.targets.push_back({std::move(name),
                                    live(address, dtype, std::move(shape), std::move(strides), device),
                                    std::move(offset)});
          },
          "name"_a, "address"_a, "dtype"_a, "shape"_a, "strides"_a, "device"_a, "offset"_a.none())
      .def("add_host", [](RestoreRequest& self, std::string name, const HostTensor& tensor) {
        if (holds_nothing_of_a_whole(tensor)) return;
        const auto offset = tensor.division ? std::optional(tensor.division->offset) : std::nullopt;
        self.targets.push_back({std::move(name), {tensor, {}}, offset});
      });
}

void bind_saving(nb::module_& module) {
  nb::class_<SaveStats>(module, "SaveStats")
      .def_ro("raw_bytes", &SaveStats::raw_bytes)
      .def_ro("stored_bytes", &SaveStats::stored_bytes)
      .def_ro("stall_seconds", &SaveStats::stall_seconds)
      .def_ro("durable_seconds", &SaveStats::durable_seconds);

  nb::class_<Save>(module, "Save")
      .def("fence", &Save::fence, ReleaseGil())
      .def("cancel", &Save::cancel, ReleaseGil())
      .def("wait_for", &Save::wait_for, "seconds"_a, ReleaseGil())
      .def("result", &Save::result, ReleaseGil())
      .def("stats", &Save::stats)
      .def(
          "then_remove",
          [](Save& self, const StorageHandle& storage, std::string path, bool even_if_failed) {
            self.then([storage = storage.get, path = std::move(path), even_if_failed](bool durable) {
              try {
                if (durable || even_if_failed) storage->remove_file(path);
              } catch (const Error& error) {
                fail("an old checkpoint stays: {}", error.what());
              }
            });
          },
          "storage"_a, "path"_a, "even_if_failed"_a, ReleaseGil())
      .def(
          "then",
          [](Save& self, nb::object action, bool even_if_failed) {
            Save::Task task = [call = python_check(std::move(action)), even_if_failed](bool durable) {
              if (!durable && !even_if_failed) return;
              if (const std::string warning = call(); !warning.empty()) throw Error(warning);
            };
            const nb::gil_scoped_release released;
            self.then(std::move(task));
          },
          "action"_a, "even_if_failed"_a,
          "Calls `action` before the save counts as ended. It returns a warning, or an empty string.")
      .def("take_warnings", &Save::take_warnings);

  module.def("heed_termination_from_parent_only", &heed_termination_from_parent_only);

  module.def("default_staging_bytes", &default_staging_bytes, "least_ranks"_a);
  module.attr("BLOCKING_STAGING_BYTES") = kBlockingStagingBytes;
  nb::class_<PythonSnapshotter>(module, "Snapshotter")
      .def(
          "__init__",
          [](PythonSnapshotter* self, std::string_view codec, int level,
             std::optional<uint64_t> staging_bytes, size_t threads, bool check_on_device) {
            new (self)
                PythonSnapshotter({{codec_from_name(codec), level}, staging_bytes, threads, check_on_device});
          },
          "codec"_a, "level"_a, "staging_bytes"_a.none(), "threads"_a, "check_on_device"_a)
      .def_ro_static("MOST_PENDING", &Snapshotter::kMostPending)
      .def(
          "save",
          [](PythonSnapshotter& self, Request& request, SinkHandle& sink, bool eager) {
            std::shared_ptr<void> delay = delay_termination();
            std::shared_ptr<Save> save = self.save(std::move(request), std::move(sink.get), eager);
            save->then([delay = std::move(delay)](bool /*durable*/) {});
            return save;
          },
          "request"_a, "sink"_a, "eager"_a, ReleaseGil())
      .def(
          "save_failure",
          [](PythonSnapshotter& self, const std::string& cause, SinkHandle& sink) {
            return self.save_failure(cause, std::move(sink.get));
          },
          "cause"_a, "sink"_a, ReleaseGil())
      .def("digests", &Snapshotter::digests, "request"_a, ReleaseGil())
      .def("staging_allocated", &Snapshotter::staging_allocated)
      .def("take_warnings", &Snapshotter::take_warnings, ReleaseGil());
}

}  // namespace

void bind_snapshot(nb::module_& module) {
  bind_host_tensor(module);
  bind_requests(module);
  bind_saving(module);

  module.def(
      "restore",
      [](store::Reader& reader, const RestoreRequest& request) { return restore(reader, request); },
      "reader"_a, "request"_a, ReleaseGil());
  module.def(
      "verify",
      [](store::Reader& reader, size_t rank, const std::function<void(uint64_t)>& progress) {
        return verify(reader, rank, progress);
      },
      "reader"_a, "rank"_a, "progress"_a, ReleaseGil());

  module.def("clear_abandoned_state_files", &offload::clear_abandoned_state_files, "folder"_a, ReleaseGil());
  module.def(
      "fail_at_exit",
      [] {
        return 0 == Py_AtExit([] {
                 offload::remove_state_files();
                 std::fflush(nullptr);
                 _exit(1);
               });
      },
      "Makes the exit status 1, after Python's own shutdown has run in full. Returns whether it could.");
}

}  // namespace tidemill::bindings

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "archive/packer.h"
#include "archive/unpacker.h"
#include "bindings.h"

namespace tidemill::bindings {

using namespace nb::literals;
using namespace archive;
using std::filesystem::path;

void bind_archive(nb::module_& module) {
  module.def("element_size", [](std::string_view dtype) { return element_size(dtype_from_name(dtype)); });

  nb::class_<Span>(module, "FileSpan")
      .def(
          "__init__",
          [](Span* self, std::string name, std::string_view dtype, Shape shape) {
            new (self) Span{std::move(name), dtype_from_name(dtype), std::move(shape)};
          },
          "name"_a, "dtype"_a, "shape"_a);

  nb::class_<BaseTensor>(module, "BaseTensor")
      .def(
          "__init__",
          [](BaseTensor* self, const path& file, uint64_t offset, uint64_t size) {
            new (self) BaseTensor{store::local_storage(), file, offset, size};
          },
          "file"_a, "offset"_a, "size"_a);
  module.def("hash_tensors", &hash_tensors, "tensors"_a, "threads"_a, "progress"_a, ReleaseGil());
  module.def(
      "tensors_over_a_base",
      [](store::Reader& reader) { return positions_needing_a_base(reader.rank_file(0).index.tensors); },
      "reader"_a, ReleaseGil());

  nb::class_<Packer>(module, "Packer")
      .def(
          "__init__",
          [](Packer* self, const path& out, std::string_view codec, size_t threads) {
            new (self) Packer(store::local_storage()->create(out), {codec_from_name(codec)}, threads);
          },
          "out"_a, "codec"_a, "threads"_a)
      .def(
          "add",
          [](Packer& self, const path& file, std::vector<Span> spans, const Progress& progress,
             const Bases& bases) {
            return self.add(*store::local_storage()->open(file), std::move(spans), progress, bases);
          },
          "file"_a, "spans"_a, "progress"_a, "bases"_a = Bases{}, ReleaseGil())
      .def("finish", &Packer::finish, "metadata"_a, ReleaseGil());

  nb::class_<Unpacker>(module, "Unpacker")
      .def(
          "__init__",
          [](Unpacker* self, store::Reader& reader, size_t threads, Bases bases) {
            new (self) Unpacker(reader.rank_file(0), threads, std::move(bases));
          },
          "reader"_a, "threads"_a, "bases"_a, nb::keep_alive<1, 2>())
      .def("verify", &Unpacker::verify, "progress"_a, ReleaseGil())
      .def(
          "extract",
          [](Unpacker& self, size_t first, size_t count, const path& out, const Progress& progress) {
            self.extract(first, count, *store::local_storage()->create(out), progress);
          },
          "first"_a, "count"_a, "out"_a, "progress"_a, ReleaseGil());
}

}  // namespace tidemill::bindings

#include "tidemill/codec.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "codec/batch/timing.h"
#include "codec/device_blob.h"
#include "codec/kernels.h"

namespace tidemill::bindings {
namespace {

using namespace nb::literals;
using Blob = nb::ndarray<const uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

ConstBytes bytes_of(const Blob& blob) {
  return std::as_bytes(std::span(blob.data(), blob.size()));
}

// Lets `fill` write straight into a bytes object, without the GIL, and trims it to the size returned.
template <typename Fill>
nb::bytes make_bytes(size_t room, const Fill& fill) {
  auto bytes = nb::steal(PyBytes_FromStringAndSize(nullptr, static_cast<Py_ssize_t>(room)));
  if (!bytes.is_valid()) throw nb::python_error();
  const Bytes out{reinterpret_cast<std::byte*>(PyBytes_AS_STRING(bytes.ptr())), room};
  const size_t size = [&] {
    const nb::gil_scoped_release released;
    return fill(out);
  }();
  PyObject* trimmed = bytes.release().ptr();
  if (_PyBytes_Resize(&trimmed, static_cast<Py_ssize_t>(size)) != 0) throw nb::python_error();
  return nb::steal<nb::bytes>(trimmed);
}

// A codec on the device of its scratch, a uint8 vector, and on one of the caller's streams.
struct StreamCodec {
  StreamCodec(const TensorView& memory, uintptr_t handle, std::string_view name, int level)
      : options{codec_from_name(name), level},
        scratch(static_cast<std::byte*>(memory.data), memory.shape.at(0)),
        device(memory.device == kHost ? device::open_cpu() : device::open_cuda(memory.device)),
        stream(device->caller_stream(handle)),
        codec(*device, *stream, codec::backend_for(*device, options),
              {.codec = options, .borrowed_scratch = scratch}) {}

  CodecOptions options;
  Bytes scratch;
  std::shared_ptr<device::Device> device;
  std::unique_ptr<device::Stream> stream;
  codec::DeviceCodec codec;
};

void bind_device_codec(nb::module_& module) {
  nb::class_<StreamCodec>(module, "DeviceCodec")
      .def(nb::init<const TensorView&, uintptr_t, std::string_view, int>(), "scratch"_a, "stream"_a,
           "codec"_a, "level"_a, ReleaseGil())
      .def(
          "compress",
          [](StreamCodec& self, const TensorView& tensor, size_t threads) {
            return make_bytes(compress_bound(tensor),
                              [&](Bytes out) { return compress(self.codec, tensor, out, threads); });
          },
          "tensor"_a, "threads"_a)
      .def(
          "decompress",
          [](StreamCodec& self, const Blob& blob, const TensorView& tensor) {
            decompress(self.codec, bytes_of(blob), tensor);
          },
          nb::sig("def decompress(self, blob: memoryview, tensor: TensorView) -> None"), "blob"_a, "tensor"_a,
          ReleaseGil())
      .def(
          "time_kernels",
          [](StreamCodec& self, const TensorView& tensor) {
            const auto times = codec::time_kernels(*self.device, tensor, self.scratch, *self.stream);
            return std::tuple(times.stored_bytes, times.encode_seconds, times.decode_seconds);
          },
          "tensor"_a, ReleaseGil())
      .def_prop_ro("trusted", [](StreamCodec& self) { return self.codec.trusted(); });

  const nb::exception<device::OutOfMemory> out_of_memory(module, "OutOfDeviceMemory", module.attr("Error"));
  module.attr("MAX_GATHER_DIMS") = codec::kMaxGatherDims;
  module.def(
      "open_gpu", [](DeviceIndex index) { device::open_cuda(index); }, "index"_a, ReleaseGil());
  module.def(
      "warn_of_full_gpu",
      [](DeviceIndex index, uint64_t needed) { codec::warn_of_full(*device::open_cuda(index), needed); },
      "index"_a, "needed"_a, ReleaseGil());
  module.def(
      "take_gpu_warnings", [](DeviceIndex index) { return device::open_cuda(index)->take_warnings(); },
      "index"_a, ReleaseGil());
  module.def(
      "kernel_record",
      [](DeviceIndex index) {
        const codec::Backend backend = codec::cuda_backend(index);
        const auto& trust = backend.trust;
        return std::tuple(backend.launch && trust->kernels != codec::Trust::kLost,
                          trust->encoded_tiles.load(), trust->decoded_tiles.load());
      },
      "index"_a, "Whether a GPU's kernels are in use, and how many tiles they have encoded and decoded.",
      ReleaseGil());
}

}  // namespace

void bind_codec(nb::module_& module) {
  bind_device_codec(module);

  module.def(
      "compress",
      [](const TensorView& tensor, std::string_view codec, int level, size_t threads) {
        const CodecOptions options{codec_from_name(codec), level};
        return make_bytes(compress_bound(tensor),
                          [&](Bytes out) { return compress(tensor, out, options, threads); });
      },
      "tensor"_a, "codec"_a, "level"_a, "threads"_a);

  module.def(
      "describe_blob",
      [](const Blob& blob) {
        const TensorView tensor = describe_blob(bytes_of(blob));
        return std::pair(dtype_name(tensor.dtype), tensor.shape);
      },
      nb::sig("def describe_blob(blob: memoryview) -> tuple[str, list[int]]"), "blob"_a, ReleaseGil());

  module.def(
      "decompress",
      [](const Blob& blob, const TensorView& tensor, size_t threads) {
        decompress(bytes_of(blob), tensor, threads);
      },
      nb::sig("def decompress(blob: memoryview, tensor: TensorView, threads: int) -> None"), "blob"_a,
      "tensor"_a, "threads"_a, ReleaseGil());

  module.def(
      "compress_with_base",
      [](const TensorView& tensor, const TensorView& base, std::string_view codec, int level,
         size_t threads) {
        const CodecOptions options{codec_from_name(codec), level};
        return make_bytes(compress_bound(tensor),
                          [&](Bytes out) { return compress_with_base(tensor, base, out, options, threads); });
      },
      "tensor"_a, "base"_a, "codec"_a, "level"_a, "threads"_a);

  module.def(
      "decompress_with_base",
      [](const Blob& blob, const TensorView& base, const TensorView& tensor, size_t threads) {
        decompress_with_base(bytes_of(blob), base, tensor, threads);
      },
      nb::sig("def decompress_with_base(blob: memoryview, base: TensorView, tensor: TensorView, threads: "
              "int) -> None"),
      "blob"_a, "base"_a, "tensor"_a, "threads"_a, ReleaseGil());

  module.def("instruction_sets", &codec::instruction_sets);
  module.def("use_instruction_set", &codec::use_instruction_set, "name"_a);
}

}  // namespace tidemill::bindings

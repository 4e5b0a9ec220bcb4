#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/set.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "engine/host_access.h"
#include "engine/make_optimizer.h"
#include "engine/pipeline.h"
#include "engine/process_local.h"
#include "engine/sum_terms.h"

namespace tidemill::bindings {
namespace {

using namespace nb::literals;
using namespace engine;

// Python's share of a core object. Destroying one may wait for a checkpoint, whose storage may need the GIL.
template <typename T>
struct Handle {
  explicit Handle(std::shared_ptr<T> shared) : core(std::move(shared)) {}
  Handle(const Handle&) = delete;
  Handle& operator=(const Handle&) = delete;
  ~Handle() {
    const nb::gil_scoped_release released;
    core.reset();
  }

  std::shared_ptr<T> core;
};

using OptimizerHandle = Handle<Optimizer>;
using PipelineHandle = Handle<Pipeline>;

class PythonLayers final : public Layers {
 public:
  explicit PythonLayers(nb::handle object) : object_(object) {}

  bool embed() override { return call("embed"); }
  void forward(size_t layer) override { call("forward", layer); }
  void loss() override { call("loss"); }
  void backward(size_t layer) override { call("backward", layer); }
  void embed_backward() override { call("embed_backward"); }
  void before_commit() override {
    const nb::gil_scoped_acquire held;
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
  }

 private:
  template <typename... Args>
  bool call(const char* method, Args... args) {
    const nb::gil_scoped_acquire held;
    return object_.attr(method)(args...).is(nb::bool_(true));
  }

  nb::handle object_;
};

// A DLPack capsule. Were nanobind to call PyTorch for us, a Ctrl-C there would come out as another error.
using ByteTensor = nb::ndarray<uint8_t, nb::ndim<1>>;

ByteTensor as_tensor(const DeviceBytes& memory, DeviceIndex index) {
  const nb::capsule owner(new DeviceBytes(memory),
                          [](void* held) noexcept { delete static_cast<DeviceBytes*>(held); });
  const int kind = index == kHost ? nb::device::cpu::value : nb::device::cuda::value;
  return {memory.data.get(), {memory.size}, owner, {}, nb::dtype<uint8_t>(), kind, std::max(index, 0)};
}

class PythonCollectives final : public Collectives {
 public:
  PythonCollectives(nb::handle object, DeviceIndex index) : object_(object), index_(index) {}

  Collectives* unless_none() { return object_.is_none() ? nullptr : this; }

  void gather(const Exchange& exchange) override { run("gather", exchange); }
  void reduce(const Exchange& exchange) override { run("reduce", exchange); }
  bool any(bool mine) override { return ask("any", mine); }
  double total(double sum_of_squares) override { return ask("total", sum_of_squares); }

 private:
  void run(const char* method, const Exchange& exchange) {
    std::vector<std::pair<size_t, size_t>> pieces;
    pieces.reserve(exchange.pieces.size());
    for (const Piece& piece : exchange.pieces) pieces.emplace_back(piece.offset, piece.bytes);
    const nb::gil_scoped_acquire held;
    object_.attr(method)(as_tensor(exchange.share, index_), as_tensor(exchange.whole, index_), pieces,
                         exchange.stream);
  }

  template <typename T>
  T ask(const char* method, T mine) {
    const nb::gil_scoped_acquire held;
    return nb::cast<T>(object_.attr(method)(mine));
  }

  nb::handle object_;
  DeviceIndex index_;
};

template <DeviceBytes (Pipeline::*kBuffer)(size_t) const>
ByteTensor buffer(const PipelineHandle& self, size_t index) {
  return as_tensor((*self.core.*kBuffer)(index), self.core->device().index());
}

void bind_host_state(nb::module_& module) {
  nb::enum_<Plane>(module, "Plane")
      .value("MASTER", Plane::kMaster)
      .value("EXP_AVG", Plane::kExpAvg)
      .value("EXP_AVG_SQ", Plane::kExpAvgSq)
      .value("BYTES", Plane::kBytes);

  nb::class_<Span>(module, "Span")
      .def_ro("track", &Span::track)
      .def_ro("name", &Span::name)
      .def_ro("block", &Span::block)
      .def_ro("start", &Span::start)
      .def_ro("end", &Span::end);

  nb::class_<StepOutcome>(module, "StepOutcome")
      .def_ro("grad_norm", &StepOutcome::grad_norm)
      .def_ro("applied", &StepOutcome::applied);

  module.def("read_host_tensor", &read_host_tensor, ReleaseGil());
  module.def("write_host_tensor", &write_host_tensor, ReleaseGil());
  using Array = nb::ndarray<uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
  module.def(
      "sum_terms",
      [](const Array& sum, const std::vector<Array>& terms, bool bfloat16) {
        const auto bytes = [](const Array& array) {
          return std::as_writable_bytes(std::span(array.data(), array.size()));
        };
        std::vector<ConstBytes> spans;
        std::ranges::transform(terms, std::back_inserter(spans), bytes);
        const nb::gil_scoped_release released;
        sum_terms(bytes(sum), spans, bfloat16);
      },
      "sum"_a.noconvert(), "terms"_a, "bfloat16"_a);
  module.def("remove_state_files", &offload::remove_state_files);
  module.def("state_file_bytes", &offload::state_file_bytes, "folder"_a, ReleaseGil());
}

// A shape, whether it is trained, and perhaps the dtype that it is stored in.
using LayoutEntry = std::variant<std::pair<Shape, bool>, std::tuple<Shape, bool, std::optional<std::string>>>;

Parameter parameter_of(const LayoutEntry& entry) {
  if (const auto* plain = std::get_if<0>(&entry)) return {plain->first, plain->second};
  const auto& [shape, trainable, stored] = std::get<1>(entry);
  return {shape, trainable, stored ? std::optional(dtype_from_name(*stored)) : std::nullopt};
}

std::vector<std::vector<Parameter>> parameters_of(const std::vector<std::vector<LayoutEntry>>& layout) {
  std::vector<std::vector<Parameter>> blocks;
  for (const auto& entries : layout) {
    std::ranges::transform(entries, std::back_inserter(blocks.emplace_back()), parameter_of);
  }
  return blocks;
}

std::optional<std::string> message_of(const std::exception_ptr& error) {
  try {
    if (error) std::rethrow_exception(error);
  } catch (const std::exception& thrown) {
    return thrown.what();
  }
  return std::nullopt;
}

void bind_optimizer(nb::module_& module) {
  using Self = const OptimizerHandle&;
  nb::class_<OptimizerHandle>(module, "HostOptimizer")
      .def(
          "__init__",
          [](OptimizerHandle* self, const std::vector<std::vector<LayoutEntry>>& layout, bool bfloat16,
             std::pair<double, double> betas, double eps, double weight_decay,
             std::optional<double> max_grad_norm, bool streaming, size_t threads,
             std::vector<std::string> folders, std::vector<int> tiers) {
            const StateOptions state{bfloat16, std::move(folders), std::move(tiers)};
            const OptimizerOptions options{
                {betas.first, betas.second, eps, weight_decay}, max_grad_norm, streaming, threads};
            new (self) OptimizerHandle(make_optimizer(parameters_of(layout), state, options));
          },
          "layout"_a, nb::kw_only(), "bfloat16"_a, "betas"_a, "eps"_a, "weight_decay"_a,
          "max_grad_norm"_a.none(), "streaming"_a, "threads"_a, "folders"_a = std::vector<std::string>(),
          "tiers"_a = std::vector<int>(), ReleaseGil())
      .def("offset",
           [](Self self, size_t block, size_t index) { return self.core->blocks().at(block)->offset(index); })
      .def("tensor", [](Self self, size_t block, size_t index,
                        Plane plane) { return self.core->blocks().at(block)->tensor(index, plane); })
      .def("is_exact", [](Self self, size_t block,
                          size_t index) { return self.core->blocks().at(block)->is_exact(index); })
      .def("begin", [](Self self, double lr) { self.core->begin(lr); })
      .def("gradient",
           [](Self self, size_t block) {
             Bytes bytes;
             {
               const nb::gil_scoped_release released;
               bytes = self.core->gradient(block);
             }
             return as_tensor({{self.core, bytes.data()}, bytes.size()}, kHost);
           })
      .def("land", [](Self self, size_t block) { self.core->land(block, nullptr); })
      .def(
          "finish", [](Self self) { return self.core->finish(); }, ReleaseGil())
      .def_prop_ro("steps", [](Self self) { return self.core->steps(); })
      .def_prop_ro("torn", [](Self self) { return self.core->torn(); })
      .def_prop_ro("state_bytes", [](Self self) { return self.core->state_bytes(); })
      .def("tear", [](Self self) { self.core->tear(); })
      .def_prop_ro("failure", [](Self self) { return message_of(self.core->failure()); })
      .def_prop_ro(
          "disk_traffic",
          [](Self self) {
            const auto [read, written] = self.core->disk_traffic();
            return std::pair(read, written);
          },
          "The bytes read and written so far.")
      .def("now", [](Self self) { return self.core->timeline().now(); })
      .def("take_spans", [](Self self) { return self.core->timeline().take(); })
      .def(
          "wait", [](Self self) { self.core->wait_for_all(); }, ReleaseGil())
      .def(
          "begin_overwrite", [](Self self) { self.core->begin_overwrite(); }, ReleaseGil())
      .def("end_overwrite", [](Self self, uint64_t steps) { self.core->end_overwrite(steps); });
}

void bind_pipeline(nb::module_& module) {
  using Self = const PipelineHandle&;
  nb::class_<PipelineHandle>(module, "Pipeline")
      .def(
          "__init__",
          [](PipelineHandle* self, const OptimizerHandle& optimizer, DeviceIndex index, uint64_t memory_limit,
             double link_bytes_per_second, double max_jitter_seconds, bool overlap, bool poison,
             size_t ranks) {
            const device::CpuOptions cpu{memory_limit, link_bytes_per_second, max_jitter_seconds};
            auto opened = index == kHost ? device::open_cpu(cpu) : device::open_cuda(index);
            new (self) PipelineHandle(make_process_local<Pipeline>(opened, optimizer.core,
                                                                   PipelineOptions{overlap, poison, ranks}));
          },
          "optimizer"_a, "device"_a, nb::kw_only(), "memory_limit"_a, "link_bytes_per_second"_a,
          "max_jitter_seconds"_a, "overlap"_a, "poison"_a, "ranks"_a = 1, ReleaseGil())
      .def(
          "step",
          [](Self self, nb::handle layers, uintptr_t stream, size_t input_bytes, size_t spilled,
             size_t input_room, double lr, nb::handle collectives) {
            PythonLayers adapter(layers);
            PythonCollectives others(collectives, self.core->device().index());
            return self.core->step(adapter, {stream, input_bytes, spilled, input_room, others.unless_none()},
                                   lr);
          },
          "layers"_a, "stream"_a, "input_bytes"_a, "spilled"_a, "input_room"_a, "lr"_a,
          "collectives"_a = nb::none(), ReleaseGil())
      .def(
          "evaluate",
          [](Self self, nb::handle layers, uintptr_t stream, size_t input_bytes, size_t input_room,
             nb::handle collectives) {
            PythonLayers adapter(layers);
            PythonCollectives others(collectives, self.core->device().index());
            self.core->evaluate(adapter, {stream, input_bytes, 0, input_room, others.unless_none()});
          },
          "layers"_a, "stream"_a, "input_bytes"_a, "input_room"_a, "collectives"_a = nb::none(), ReleaseGil())
      .def(
          "keep_weights", [](Self self, const std::set<size_t>& layers) { self.core->keep_weights(layers); },
          ReleaseGil())
      .def("weights", &buffer<&Pipeline::weights>)
      .def("gradient", &buffer<&Pipeline::gradient>)
      .def("input", &buffer<&Pipeline::input>)
      .def_prop_ro("input_capacity", [](Self self) { return self.core->input_capacity(); })
      .def_prop_ro("uploaded_bytes", [](Self self) { return self.core->uploaded_bytes(); })
      .def_prop_ro("running", [](Self self) { return self.core->running(); })
      .def_prop_ro("device_bytes", [](Self self) { return self.core->device_bytes(); });
}

}  // namespace

void bind_engine(nb::module_& module) {
  bind_host_state(module);
  bind_optimizer(module);
  bind_pipeline(module);
}

}  // namespace tidemill::bindings

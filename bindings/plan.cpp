#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "plan/cost.h"
#include "plan/training.h"

namespace tidemill::bindings {

using namespace nb::literals;

namespace {

void bind_cost(nb::module_& module) {
  nb::class_<Job>(module, "Job")
      .def(nb::init<double, double, double, double, double, double, double, double>(), "checkpoint_bytes"_a,
           "gpus"_a, "interval_seconds"_a, "step_seconds"_a, "kept"_a, "gpu_hour_price"_a,
           "gib_month_price"_a, "seconds_between_failures"_a);
  nb::class_<Cost>(module, "Cost")
      .def_ro("stored_bytes", &Cost::stored_bytes)
      .def_ro("write_seconds", &Cost::write_seconds)
      .def_ro("stall_seconds", &Cost::stall_seconds)
      .def_ro("written_bytes", &Cost::written_bytes)
      .def_ro("idle_gpu_hours", &Cost::idle_gpu_hours)
      .def_ro("idle_cost", &Cost::idle_cost)
      .def_ro("storage_cost", &Cost::storage_cost)
      .def_ro("total_cost", &Cost::total_cost)
      .def_ro("lost_work_cost", &Cost::lost_work_cost)
      .def_ro("advised_interval_seconds", &Cost::advised_interval_seconds)
      .def_ro("advised_cost", &Cost::advised_cost);
  nb::class_<Costs>(module, "Costs")
      .def_ro("blocking", &Costs::blocking)
      .def_ro("compressed", &Costs::compressed)
      .def_ro("lazy", &Costs::lazy);
  module.def("monthly_costs", &monthly_costs, "job"_a, "path"_a);
}

void bind_engineing_plan(nb::module_& module) {
  nb::class_<PlannedBlock>(module, "PlannedBlock")
      .def(nb::init<double, double>(), "parameters"_a, "trainable"_a);
  nb::class_<PlannedModel>(module, "PlannedModel")
      .def(nb::init<PlannedBlock, std::vector<PlannedBlock>, double, double, double, double>(), "outer"_a,
           "layers"_a, "largest_tensor"_a, "hidden_size"_a, "vocab_size"_a, "active_share"_a);
  nb::class_<Workload>(module, "Workload")
      .def(nb::init<double, bool, double, double, double, std::optional<double>>(), "element_bytes"_a,
           "streaming"_a, "tokens"_a, "working_bytes"_a, "runtime_bytes"_a, "staging_bytes"_a.none());
  nb::class_<Hardware>(module, "Hardware")
      .def(nb::init<bool, double, std::optional<double>, double, double, double>(), "device_is_host"_a,
           "host_bytes"_a, "device_bytes"_a.none(), "flops"_a, "link_speed"_a, "update_speed"_a);
  nb::class_<TrainingPlan>(module, "TrainingPlan")
      .def_ro("parameters", &TrainingPlan::parameters)
      .def_ro("trainable", &TrainingPlan::trainable)
      .def_ro("state_bytes", &TrainingPlan::state_bytes)
      .def_ro("gradient_bytes", &TrainingPlan::gradient_bytes)
      .def_ro("spilled_bytes", &TrainingPlan::spilled_bytes)
      .def_ro("runtime_bytes", &TrainingPlan::runtime_bytes)
      .def_ro("host_bytes", &TrainingPlan::host_bytes)
      .def_ro("staging_bytes", &TrainingPlan::staging_bytes)
      .def_ro("slot_bytes", &TrainingPlan::slot_bytes)
      .def_ro("input_bytes", &TrainingPlan::input_bytes)
      .def_ro("working_bytes", &TrainingPlan::working_bytes)
      .def_ro("device_bytes", &TrainingPlan::device_bytes)
      .def_ro("fits_host", &TrainingPlan::fits_host)
      .def_ro("fits_device", &TrainingPlan::fits_device)
      .def_ro("tokens_to_hide_transfers", &TrainingPlan::tokens_to_hide_transfers)
      .def_ro("step_seconds", &TrainingPlan::step_seconds)
      .def_ro("stored_bytes", &TrainingPlan::stored_bytes)
      .def_ro("write_seconds", &TrainingPlan::write_seconds)
      .def_ro("stall_seconds", &TrainingPlan::stall_seconds);
  module.def("plan_training", &plan_training, "model"_a, "work"_a, "hardware"_a, "path"_a);
}

}  // namespace

void bind_plan(nb::module_& module) {
  nb::class_<SavePath>(module, "SavePath")
      .def(nb::init<double, double, double, double, double>(), "ratio"_a, "storage_speed"_a, "codec_speed"_a,
           "copy_speed"_a, "staging_bytes"_a);
  bind_cost(module);
  bind_engineing_plan(module);
}

}  // namespace tidemill::bindings

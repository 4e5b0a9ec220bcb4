#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>
#include <unistd.h>

#include "bindings.h"
#include "handles.h"
#include "mirror/sources.h"

namespace tidemill::bindings {

using namespace nb::literals;
using namespace mirror;

namespace {

// Lets Ctrl-C through a wait.
void check_signals() {
  const nb::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

}  // namespace

// A thread that hangs in the store cannot be joined, and a forked child has none. The object is then let be.
MirrorHandle::~MirrorHandle() {
  if (getpid() == process) {
    const nb::gil_scoped_release released;
    if (get->stop(0.2)) {
      get.reset();
      return;
    }
  }
  [[maybe_unused]] const auto* abandoned = new (std::nothrow) std::shared_ptr<Mirror>(std::move(get));
}

void bind_mirror(nb::module_& module) {
  struct Hurry {
    std::shared_ptr<Mirror> mirror;
    std::shared_ptr<void> held;
  };
  nb::class_<Hurry>(module, "Hurry").def("close", [](Hurry& self) { self.held = nullptr; });

  nb::class_<MirrorHandle>(module, "Mirror")
      .def(
          "__init__",
          [](MirrorHandle* self, const FolderHandle& folder, const RewriterHandle& rewriter,
             const StorageHandle& storage, std::string path, const RetentionHandle& retention,
             double timeout) {
            MirrorOptions options{retention.get, rewriter.get->options(), timeout};
            new (self) MirrorHandle{std::make_shared<Mirror>(folder.get, rewriter.get, storage.get,
                                                             std::move(path), std::move(options)),
                                    getpid()};
          },
          "folder"_a, "rewriter"_a, "storage"_a, "path"_a, "retention"_a, "timeout"_a)
      .def(
          "catch_up", [](MirrorHandle& self) { self.get->catch_up(); }, ReleaseGil())
      .def(
          "hurry",
          [](MirrorHandle& self, bool last) {
            return Hurry{self.get, self.get->hurry(last)};
          },
          "last"_a, ReleaseGil())
      .def(
          "wait_for",
          [](MirrorHandle& self, double seconds) -> std::optional<bool> {
            const Mirror::Progress progress = self.get->wait_for(seconds);
            if (progress == Mirror::Progress::kWorking) return std::nullopt;
            return progress == Mirror::Progress::kDone;
          },
          "seconds"_a, "True if it is done, False if it is failing, and None while it works.", ReleaseGil())
      .def("note_save_elsewhere", [](MirrorHandle& self) { self.get->note_save_elsewhere(); })
      .def("is_settled", [](MirrorHandle& self) { return self.get->is_settled(); })
      .def(
          "shortfall", [](MirrorHandle& self) { return self.get->shortfall(); }, ReleaseGil())
      .def(
          "take_warnings", [](MirrorHandle& self) { return self.get->take_warnings(); }, ReleaseGil())
      .def(
          "stop", [](MirrorHandle& self, double seconds) { return self.get->stop(seconds); }, "seconds"_a,
          ReleaseGil())
      .def(
          "steps", [](MirrorHandle& self) { return steps(good_in_both(*self.get, check_signals)); },
          ReleaseGil())
      .def(
          "checkpoints",
          [](MirrorHandle& self) {
            std::vector<
                std::tuple<int64_t, std::string, std::optional<double>, bool, std::optional<std::string>>>
                found;
            for (const Held& each : good_in_both(*self.get, check_signals)) {
              const store::Summary& summary = each.summary;
              found.emplace_back(each.step, each.path, summary.metric, summary.thinned,
                                 summary.base ? std::optional(summary.base->name) : std::nullopt);
            }
            return found;
          },
          "The step, path, metric, thinning and base of the good ones in either place, oldest first.",
          ReleaseGil())
      .def(
          "ranking",
          [](MirrorHandle& self, bool highest) {
            return ranking(good_in_both(*self.get, check_signals),
                           highest ? store::Best::kHighest : store::Best::kLowest);
          },
          "highest"_a, ReleaseGil());

  nb::class_<Sources>(module, "Sources")
      .def(
          "__init__",
          [](Sources* self, MirrorHandle& mirror, std::optional<int64_t> step) {
            new (self) Sources(*mirror.get, step, check_signals);
          },
          "mirror"_a, "step"_a.none(), nb::keep_alive<1, 2>())
      .def("next", &Sources::next, ReleaseGil())
      .def("damaged", &Sources::damaged, "cause"_a, ReleaseGil())
      .def("gone", &Sources::gone, "cause"_a)
      .def("is_mirrored", &Sources::is_mirrored)
      .def("accept", &Sources::accept, "is_restore"_a, ReleaseGil());
}

}  // namespace tidemill::bindings

#include <nanobind/stl/function.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <unistd.h>

#include <thread>

#include "bindings.h"
#include "handles.h"
#include "python_storage.h"
#include "rewrite/copy_whole.h"

namespace tidemill::bindings {

using namespace nb::literals;
using namespace rewrite;

// Its thread may need the GIL to end. A forked child has no such thread, and lets the object be.
RewriterHandle::~RewriterHandle() {
  if (getpid() != process) {
    [[maybe_unused]] const auto* abandoned = new (std::nothrow) std::shared_ptr<Rewriter>(std::move(get));
    return;
  }
  const nb::gil_scoped_release released;
  // Off the main thread this may be a garbage collection inside the very work that it would wait for.
  if (gettid() != process && !get->wait_for(0)) {
    try {
      std::thread([rewriter = std::move(get)] { rewriter->stop(); }).detach();
    } catch (const std::system_error&) {
      // Then it has been stopped here, by its destructor.
    }
    return;
  }
  get->stop();
  get.reset();
}

void bind_rewrite(nb::module_& module) {
  struct Pause {
    std::shared_ptr<void> held;
  };
  nb::class_<Pause>(module, "Pause").def("close", [](Pause& self) { self.held = nullptr; });

  nb::class_<RewriterHandle>(module, "Rewriter")
      .def(
          "__init__",
          [](RewriterHandle* self, const FolderHandle& folder, bool differences, bool chains_grow,
             const nb::object& droppable, std::string_view codec, int level, size_t threads, size_t rank,
             double timeout) {
            RewriteOptions options{differences, chains_grow, nullptr, {codec_from_name(codec), level},
                                   threads,     rank,        timeout};
            if (!droppable.is_none()) options.droppable = python_names(droppable);
            new (self) RewriterHandle{std::make_shared<Rewriter>(folder.get, std::move(options)), getpid()};
          },
          "folder"_a, "differences"_a, "chains_grow"_a, "droppable"_a.none(), "codec"_a, "level"_a,
          "threads"_a, "rank"_a, "timeout"_a)
      .def("pause", [](RewriterHandle& self) { return Pause{self.get->pause()}; })
      .def(
          "wait_for", [](RewriterHandle& self, double seconds) { return self.get->wait_for(seconds); },
          "seconds"_a, ReleaseGil())
      .def(
          "stop", [](RewriterHandle& self) { self.get->stop(); }, ReleaseGil());

  module.def(
      "copy_whole",
      [](store::Reader& checkpoint, const StorageHandle& storage, const std::string& folder,
         const std::function<void()>& proceed) { copy_whole(checkpoint, *storage.get, folder, proceed); },
      "checkpoint"_a, "storage"_a, "folder"_a, "proceed"_a, ReleaseGil());
}

}  // namespace tidemill::bindings

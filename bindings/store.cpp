#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include "base/dtype.h"
#include "bindings.h"
#include "handles.h"
#include "python_storage.h"
#include "store/fallback.h"
#include "store/names.h"
#include "store/reader.h"

namespace tidemill::bindings {

using namespace nb::literals;
using namespace store;

namespace {

struct AttachmentHandle {
  std::shared_ptr<const Attachment> get;
};

struct ExtrasHandle {
  CheckpointExtras get;
};

Best order_of(bool highest) {
  return highest ? Best::kHighest : Best::kLowest;
}

void bind_folder(nb::module_& module) {
  nb::class_<Checkpoint>(module, "Checkpoint")
      .def_ro("step", &Checkpoint::step)
      .def_ro("path", &Checkpoint::path);

  nb::class_<RetentionHandle>(module, "Retention")
      .def(
          "__init__",
          [](RetentionHandle* self, size_t keep, int64_t every, std::vector<int64_t> named_best, size_t best,
             bool highest, size_t weights) {
            const Retention whole = either(keep_newest(keep, std::move(named_best)), keep_every(every));
            new (self) RetentionHandle{
                either(whole, either(keep_best(best, order_of(highest)), keep_weights(weights)))};
          },
          "keep"_a, "keep_every"_a = 0, "best"_a = std::vector<int64_t>(), "keep_best"_a = 0,
          "highest"_a = false, "keep_weights"_a = 0);

  nb::class_<AttachmentHandle>(module, "Attachment")
      .def("__init__", [](AttachmentHandle* self, std::string name, const nb::bytes& contents) {
        new (self) AttachmentHandle{
            std::make_shared<Attachment>(Attachment{std::move(name), {contents.c_str(), contents.size()}})};
      });

  nb::class_<ExtrasHandle>(module, "Extras")
      .def(
          "__init__",
          [](ExtrasHandle* self, const std::vector<AttachmentHandle>& attachments,
             std::optional<double> metric, const RewriterHandle& rewriter, const MirrorHandle* mirror) {
            new (self) ExtrasHandle{{{}, metric, rewriter.get, mirror != nullptr ? mirror->get : nullptr}};
            for (const AttachmentHandle& each : attachments) self->get.attachments.push_back(each.get);
          },
          "attachments"_a, "metric"_a.none(), "rewriter"_a, "mirror"_a.none());

  module.attr("TRAINER_STATE_NAME") = kTrainerStateName;
  module.attr("RUN_PREFIX") = kRunPrefix;

  nb::class_<FolderHandle>(module, "Folder")
      .def(
          "__init__",
          [](FolderHandle* self, const StorageHandle& storage, std::string path, bool for_trainer) {
            const auto strategy = for_trainer ? commit_for_trainer : usual_commit;
            new (self) FolderHandle{std::make_shared<Folder>(strategy(storage.get, std::move(path)))};
          },
          "storage"_a, "path"_a, "for_trainer"_a = false)
      .def(
          "checkpoints", [](FolderHandle& self) { return self.get->list(); }, ReleaseGil())
      .def(
          "steps", [](FolderHandle& self) { return self.get->steps(); }, ReleaseGil())
      .def(
          "ranking", [](FolderHandle& self, bool highest) { return self.get->ranking(order_of(highest)); },
          "highest"_a, ReleaseGil())
      .def(
          "lock", [](FolderHandle& self) { self.get->lock(); }, ReleaseGil())
      .def(
          "unlock", [](FolderHandle& self) { self.get->unlock(); }, ReleaseGil())
      .def(
          "begin", [](FolderHandle& self, int64_t step) { return self.get->begin(step); }, ReleaseGil())
      .def("commit",
           [](FolderHandle& self, const std::string& draft, const std::vector<nb::bytes>& given) {
             std::vector<std::string> reports;
             reports.reserve(given.size());
             for (const nb::bytes& report : given) reports.emplace_back(report.c_str(), report.size());
             const nb::gil_scoped_release released;
             return commit_reports(*self.get, draft, reports);
           })
      .def(
          "abandon", [](FolderHandle& self, const std::string& draft) { self.get->abandon(draft); },
          ReleaseGil())
      .def(
          "prune",
          [](FolderHandle& self, const RetentionHandle& retention) { self.get->prune(retention.get); },
          ReleaseGil())
      .def(
          "record_damage", [](FolderHandle& self) { self.get->record_damage(); }, ReleaseGil())
      .def("note_unreadable",
           [](FolderHandle& self, const std::string& path) { self.get->note_unreadable(path); })
      .def("take_warnings", [](FolderHandle& self) { return self.get->take_warnings(); });

  nb::class_<Fallback>(module, "Fallback")
      .def(
          "__init__",
          [](Fallback* self, FolderHandle& folder, std::optional<int64_t> step) {
            new (self) Fallback(*folder.get, step);
          },
          "folder"_a, "step"_a.none(), nb::keep_alive<1, 2>())
      .def("next", &Fallback::next, ReleaseGil())
      .def("damaged", &Fallback::damaged, "cause"_a, ReleaseGil())
      .def("gone", &Fallback::gone, "cause"_a);

  nb::class_<Patience>(module, "Patience").def(nb::init<>()).def("spend", &Patience::spend, "cause"_a);
}

struct RankPartHandle {
  std::shared_ptr<RankPart> get;
};

void bind_rank_part(nb::module_& module) {
  nb::class_<RankPartHandle>(module, "RankPart")
      .def(
          "__init__",
          [](RankPartHandle* self, const StorageHandle& storage, std::string draft, int64_t step,
             size_t rank) {
            new (self) RankPartHandle{
                std::make_shared<RankPart>(RankPart{storage.get, std::move(draft), step, rank, {}})};
          },
          "storage"_a, "draft"_a, "step"_a, "rank"_a)
      .def("sink", [](const RankPartHandle& self) { return SinkHandle{rank_sink(self.get)}; })
      .def("report", [](const RankPartHandle& self) {
        return nb::bytes(self.get->report.data(), self.get->report.size());
      });
}

void bind_reader(nb::module_& module) {
  using Described = std::tuple<std::string, std::string_view, Shape>;
  using Sized = std::tuple<std::string, std::string_view, Shape, uint64_t, uint64_t>;
  nb::class_<Reader>(module, "Reader")
      .def_static(
          "open_file",
          [](const StorageHandle& storage, const std::string& path) {
            return Reader::open_file(storage.get, path);
          },
          ReleaseGil())
      .def_static(
          "open_folder",
          [](const StorageHandle& storage, const std::string& path) {
            return Reader::open_folder(storage.get, path);
          },
          ReleaseGil())
      .def("expect_unchanged", &Reader::expect_unchanged, ReleaseGil())
      .def("close", &Reader::close, ReleaseGil())
      .def_prop_ro("path", &Reader::path)
      .def_prop_ro("step", &Reader::step)
      .def_prop_ro("ranks", &Reader::ranks)
      .def_prop_ro("metric",
                   [](const Reader& self) {
                     const auto& manifest = self.manifest();
                     return manifest ? manifest->metric : std::nullopt;
                   })
      .def_prop_ro("thinned",
                   [](const Reader& self) {
                     const auto& manifest = self.manifest();
                     return manifest && manifest->thinned;
                   })
      .def_prop_ro("base_name",
                   [](const Reader& self) -> std::optional<std::string> {
                     const auto& manifest = self.manifest();
                     if (manifest && manifest->base) return manifest->base->name;
                     return std::nullopt;
                   })
      .def("base", &Reader::base, nb::rv_policy::reference_internal, ReleaseGil(),
           nb::sig("def base(self) -> Reader | None"))
      .def(
          "dropped",
          [](Reader& self, size_t rank) {
            std::vector<std::string> names;
            const auto& manifest = self.manifest();
            if (!manifest || !manifest->thinned) return names;
            for (const TensorPieces& tensor : self.list(rank)) {
              if (self.is_dropped(tensor, rank)) names.push_back(tensor.name);
            }
            return names;
          },
          "rank"_a, "Those of the rank's tensors that thinning has left without values.", ReleaseGil())
      .def(
          "metadata", [](Reader& self, size_t rank) { return self.rank_file(rank).index.metadata; }, "rank"_a,
          ReleaseGil())
      .def(
          "file_bytes", [](Reader& self, size_t rank) { return self.rank_file(rank).file->size(); }, "rank"_a,
          ReleaseGil())
      .def(
          "tensors",
          [](Reader& self, size_t rank) {
            std::vector<Described> tensors;
            for (auto& each : self.list(rank))
              tensors.emplace_back(each.name, dtype_name(each.dtype), each.shape);
            return tensors;
          },
          "rank"_a, "Name, dtype and whole shape of each tensor that the rank can read.", ReleaseGil())
      .def(
          "entries",
          [](Reader& self, size_t rank) {
            std::vector<Sized> entries;
            for (const TensorEntry& each : self.rank_file(rank).index.tensors) {
              entries.emplace_back(each.name, dtype_name(each.dtype), each.global_shape,
                                   byte_size(each.dtype, each.box.shape), each.stored_bytes());
            }
            return entries;
          },
          "rank"_a, "Name, dtype, whole shape, raw bytes and stored bytes of each piece in the rank's file.",
          ReleaseGil());
}

}  // namespace

void bind_store(nb::module_& module) {
  const nb::exception<Discarded> discarded(module, "Discarded", module.attr("Error"));
  const nb::exception<Gone> gone(module, "Gone", module.attr("Error"));
  const nb::exception<Unreadable> unreadable(module, "Unreadable", module.attr("Error"));

  nb::class_<StorageHandle>(module, "Storage")
      .def(
          "names",
          [](const StorageHandle& self, const std::string& folder) {
            std::vector<Listed> entries;
            {
              const nb::gil_scoped_release released;
              entries = self.get->list(folder);
            }
            std::vector<nb::str> names;
            names.reserve(entries.size());
            for (const Listed& entry : entries) {
              names.emplace_back(
                  nb::bytes(entry.name.data(), entry.name.size()).attr("decode")("utf-8", "surrogateescape"));
            }
            return names;
          },
          "folder"_a, "Bytes that are not UTF-8 become surrogates, as in os.listdir.")
      .def(
          "exists", [](const StorageHandle& self, const std::string& path) { return self.get->exists(path); },
          "path"_a, ReleaseGil())
      .def(
          "is_checkpoint",
          [](const StorageHandle& self, const std::string& folder) {
            const std::vector<Listed> files = self.get->list(folder);
            return has(files, kManifestName) || has(files, rank_file_name(0));
          },
          "folder"_a, "Whether this is one checkpoint's folder, whole or not.", ReleaseGil())
      .def(
          "remove_file",
          [](const StorageHandle& self, const std::string& path) { self.get->remove_file(path); }, "path"_a,
          ReleaseGil())
      .def_static("local", [] { return StorageHandle{local_storage()}; })
      .def_static("objects",
                  [](nb::object store) { return StorageHandle{object_storage(std::move(store))}; });

  nb::class_<GroupHandle>(module, "Group").def("__init__", [](GroupHandle* self, const nb::object& group) {
    new (self) GroupHandle{python_group(group)};
  });

  bind_folder(module);
  bind_reader(module);

  nb::class_<SinkHandle>(module, "Sink", "Where one save goes. A save uses it up.")
      .def_static("file",
                  [](const StorageHandle& storage, std::string path) {
                    return SinkHandle{file_sink(storage.get, std::move(path))};
                  })
      .def_static(
          "checkpoint",
          [](const FolderHandle& folder, int64_t step, const RetentionHandle& retention,
             const GroupHandle* group, const ExtrasHandle& extras) {
            return SinkHandle{checkpoint_sink(folder.get, step, retention.get,
                                              group != nullptr ? group->get : nullptr, extras.get)};
          },
          "folder"_a, "step"_a, "retention"_a, "group"_a.none(), "extras"_a);
  bind_rank_part(module);
}

}  // namespace tidemill::bindings

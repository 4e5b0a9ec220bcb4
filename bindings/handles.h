// How Python holds objects that the core's threads also own. nanobind's own shared_ptr would refer back to
// the Python object, and so need the GIL wherever the core drops it.
#pragma once

#include <memory>

#include "mirror/mirror.h"
#include "rewrite/rewriter.h"
#include "store/sink.h"

namespace tidemill::bindings {

struct StorageHandle {
  std::shared_ptr<store::Storage> get;
};

struct FolderHandle {
  std::shared_ptr<store::Folder> get;
};

struct GroupHandle {
  std::shared_ptr<store::Group> get;
};

struct RewriterHandle {
  std::shared_ptr<rewrite::Rewriter> get;
  pid_t process;

  ~RewriterHandle();
};

struct MirrorHandle {
  std::shared_ptr<mirror::Mirror> get;
  pid_t process;

  ~MirrorHandle();
};

struct RetentionHandle {
  store::Retention get;
};

struct SinkHandle {
  std::unique_ptr<store::Sink> get;
};

}  // namespace tidemill::bindings

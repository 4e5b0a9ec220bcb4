#include "bindings.h"

NB_MODULE(_core, module) {
  using namespace tidemill::bindings;
  // Objects that a script leaves in its globals are no leak worth a warning at exit.
  nb::set_leak_warnings(false);
  bind_base(module);
  bind_codec(module);
  bind_store(module);
  bind_snapshot(module);
  bind_rewrite(module);
  bind_mirror(module);
  bind_archive(module);
  bind_engine(module);
}

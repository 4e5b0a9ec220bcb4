// The simulated machine. There is one in a process, made by the first call and never destroyed.
//
// One lock guards all of it, and is held while queued work runs. That work never calls Python or waits for
// another thread, so the lock cannot deadlock with the GIL or with the caller's own locks.
#pragma once

#include <mutex>

#include "machine/contexts.h"
#include "machine/counters.h"
#include "machine/memory.h"
#include "machine/modules.h"
#include "machine/settings.h"
#include "machine/streams.h"

namespace gpu_sim {

struct Machine {
  std::mutex mutex;
  Settings settings = read_settings();
  Counters counters;
  Contexts contexts{settings, counters};
  Memory memory{settings, counters};
  Streams streams{settings};
  Modules modules{settings};
  bool initialized = false;
  bool forked_after_initializing = false;

  // What cuInit does, and the runtime's first call.
  void initialize();
};

Machine& machine();

}  // namespace gpu_sim

#include "machine/machine.h"

#include <pthread.h>

#include "machine/refusal.h"

namespace gpu_sim {

void Machine::initialize() {
  if (forked_after_initializing) throw Refusal{CUDA_ERROR_NOT_INITIALIZED};
  if (settings.devices == 0) throw Refusal{CUDA_ERROR_NO_DEVICE};
  initialized = true;
}

Machine& machine() {
  static Machine* const instance = [] {
    auto* made = new Machine;
    pthread_atfork([] { machine().mutex.lock(); }, [] { machine().mutex.unlock(); },
                   [] {
                     machine().forked_after_initializing = machine().initialized;
                     machine().mutex.unlock();
                   });
    return made;
  }();
  return *instance;
}

}  // namespace gpu_sim

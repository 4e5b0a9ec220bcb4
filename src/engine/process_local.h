// For objects whose threads and memory a forked child does not inherit. The child must not even destroy
// them: it would unmap addresses that it may have reused.
#pragma once

#include <unistd.h>

#include <memory>
#include <utility>

namespace tidemill::engine {

template <typename T, typename... Args>
std::shared_ptr<T> make_process_local(Args&&... args) {
  return {new T(std::forward<Args>(args)...), [process = getpid()](T* object) {
            if (getpid() == process) delete object;
          }};
}

}  // namespace tidemill::engine

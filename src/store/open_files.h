// The files that one reader holds open, within a limit, so that it can read more files than the process has
// descriptors. The one used longest ago is closed first. Any thread may call it.
#pragma once

#include <functional>
#include <list>
#include <memory>

#include "base/mutex.h"
#include "store/storage.h"

namespace tidemill::store {

class OpenFiles {
 public:
  using Open = std::function<std::unique_ptr<ReadFile>()>;

  explicit OpenFiles(size_t most) : most_(most) {}

  // Gives `action` the file with this number, which `open` opens if need be. Waits while all are in use.
  void use(size_t number, const Open& open, const std::function<void(const ReadFile&)>& action);

  // Closes all that are not in use.
  void close();

 private:
  struct Slot {
    size_t number;
    std::unique_ptr<ReadFile> file;
    size_t users = 0;
  };

  Slot& take(size_t number, const Open& open);
  void give_back(Slot& slot);

  Mutex mutex_;
  Condition given_back_;
  size_t most_ GUARDED_BY(mutex_);
  std::list<Slot> slots_ GUARDED_BY(mutex_);  // In the order of their last use.
};

}  // namespace tidemill::store

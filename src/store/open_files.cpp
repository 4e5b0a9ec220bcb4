#include "store/open_files.h"

#include <algorithm>

namespace tidemill::store {

void OpenFiles::use(size_t number, const Open& open, const std::function<void(const ReadFile&)>& action) {
  Slot& slot = take(number, open);
  try {
    action(*slot.file);
  } catch (...) {
    give_back(slot);
    throw;
  }
  give_back(slot);
}

OpenFiles::Slot& OpenFiles::take(size_t number, const Open& open) {
  const MutexLock lock(mutex_);
  for (;;) {
    if (const auto found = std::ranges::find(slots_, number, &Slot::number); found != slots_.end()) {
      slots_.splice(slots_.end(), slots_, found);
      ++found->users;
      return *found;
    }
    if (slots_.size() < most_) {
      try {
        slots_.push_back({number, open()});
      } catch (const OutOfDescriptors&) {
        if (slots_.empty()) throw;
        most_ = (slots_.size() + 1) / 2;  // The rest of the process needs some too.
      }
    } else if (const auto idle = std::ranges::find(slots_, 0U, &Slot::users); idle != slots_.end()) {
      slots_.erase(idle);
    } else {
      given_back_.wait(mutex_);
    }
  }
}

void OpenFiles::give_back(Slot& slot) {
  const MutexLock lock(mutex_);
  --slot.users;
  given_back_.notify_all();
}

void OpenFiles::close() {
  const MutexLock lock(mutex_);
  slots_.remove_if([](const Slot& slot) { return slot.users == 0; });
}

}  // namespace tidemill::store

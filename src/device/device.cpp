#include "device/device.h"

#include "base/fail.h"

namespace tidemill::device {

std::string Device::name() const {
  return index() == kHost ? "the CPU device" : formatted("cuda:{}", index());
}

void Device::warn_once(Trouble trouble, std::string message) {
  const MutexLock lock(warnings_mutex_);
  if (troubles_.insert(trouble).second) warnings_.push_back(std::move(message));
}

std::vector<std::string> Device::take_warnings() {
  const MutexLock lock(warnings_mutex_);
  return std::exchange(warnings_, {});
}

}  // namespace tidemill::device

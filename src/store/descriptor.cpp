#include "store/descriptor.h"

#include <fcntl.h>
#include <unistd.h>

#include <system_error>
#include <utility>

#include "base/fail.h"
#include "store/storage.h"

namespace tidemill::store {

bool is_unsupported(int code) {
  return code == ENOSYS || code == EOPNOTSUPP || code == EPERM;
}

void fail_io(std::string_view action, const std::string& path, int code) {
  const std::string message =
      formatted("cannot {} {}: {}", action, path, std::generic_category().message(code));
  // ESTALE is how NFS says that another host has removed it.
  if (code == ENOENT || code == ESTALE) throw NotFound(message);
  if (code == EMFILE || code == ENFILE) throw OutOfDescriptors(message);
  if (code == EACCES) throw Denied(message);
  if (is_unsupported(code)) throw Unsupported(message);
  throw Error(message);
}

Descriptor::Descriptor(const std::string& path, int flags, std::string_view action)
    : fd_(::open(path.c_str(), flags | O_CLOEXEC, 0666)) {
  if (fd_ < 0) fail_io(action, path);
}

int Descriptor::close() {
  return fd_ < 0 ? 0 : ::close(std::exchange(fd_, -1));
}

bool Descriptor::set_direct(bool on) const {
  return fcntl(fd_, F_SETFL, on ? O_DIRECT : 0) == 0 && on;
}

}  // namespace tidemill::store

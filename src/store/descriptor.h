// An open file of the operating system, and its error numbers as the exceptions of store/storage.h.
#pragma once

#include <cerrno>
#include <string>
#include <string_view>

namespace tidemill::store {

// Whether this is how a file system says that it has no such operation.
bool is_unsupported(int code);

[[noreturn]] void fail_io(std::string_view action, const std::string& path, int code = errno);

class Descriptor {
 public:
  Descriptor(const std::string& path, int flags, std::string_view action);
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor() { close(); }

  int get() const { return fd_; }
  int close();

  // Returns whether direct I/O is on afterwards.
  bool set_direct(bool on) const;

 private:
  int fd_;
};

}  // namespace tidemill::store

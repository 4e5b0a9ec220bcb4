// Storage on a POSIX file system. Large transfers use direct I/O, which saves a copy and keeps checkpoints
// from pushing training data out of the page cache; wherever that is refused, they quietly go buffered.
#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <climits>
#include <filesystem>
#include <system_error>

#include "base/fail.h"
#include "store/storage.h"

namespace tidemill::store {
namespace {

namespace fs = std::filesystem;

// Of those whose nanoseconds fit in 64 bits.
constexpr int64_t kLastSecond = INT64_MAX / 1'000'000'000 - 1;

[[noreturn]] void fail_io(std::string_view action, const std::string& path, int code = errno) {
  const std::string cause = std::generic_category().message(code);
  if (code == ENOENT) fail<NotFound>("cannot {} {}: {}", action, path, cause);
  fail("cannot {} {}: {}", action, path, cause);
}

class Descriptor {
 public:
  Descriptor(const std::string& path, int flags, std::string_view action)
      : fd_(::open(path.c_str(), flags | O_CLOEXEC, 0666)) {
    if (fd_ < 0) fail_io(action, path);
  }
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor() { close(); }

  int get() const { return fd_; }
  int close() { return fd_ < 0 ? 0 : ::close(std::exchange(fd_, -1)); }

  // Returns whether direct I/O is on afterwards.
  bool set_direct(bool on) const { return fcntl(fd_, F_SETFL, on ? O_DIRECT : 0) == 0 && on; }

 private:
  int fd_;
};

class LocalWriteFile : public WriteFile {
 public:
  explicit LocalWriteFile(const std::string& path)
      : path_(path), fd_(path, O_WRONLY | O_CREAT | O_EXCL, "create"), direct_(fd_.set_direct(true)) {}

  void append(std::span<const ConstBytes> blocks) override {
    const auto unaligned = std::find_if(blocks.begin(), blocks.end(), [](ConstBytes block) {
      return (reinterpret_cast<uintptr_t>(block.data()) | block.size()) % kDirectAlignment != 0;
    });
    write({blocks.begin(), unaligned});
    if (unaligned == blocks.end()) return;
    if (direct_) direct_ = fd_.set_direct(false);
    write({unaligned, blocks.end()});
  }

  void finish() override {
    if (fsync(fd_.get()) != 0) fail_io("sync", path_);
    if (fd_.close() != 0 && errno != EINTR) fail_io("close", path_);
  }

 private:
  void write(std::span<const ConstBytes> blocks) {
    std::vector<iovec> parts;
    for (const ConstBytes block : blocks) {
      if (!block.empty()) parts.push_back({const_cast<std::byte*>(block.data()), block.size()});
    }
    for (size_t first = 0; first < parts.size();) {
      ssize_t done = writev(fd_.get(), &parts[first], std::min<size_t>(parts.size() - first, IOV_MAX));
      if (done < 0 && errno == EINVAL && direct_) {
        direct_ = fd_.set_direct(false);
      } else if (done < 0 && errno != EINTR) {
        fail_io("write", path_);
      }
      while (done > 0) {
        iovec& part = parts[first];
        const size_t taken = std::min<size_t>(done, part.iov_len);
        part = {static_cast<char*>(part.iov_base) + taken, part.iov_len - taken};
        done -= taken;
        if (part.iov_len == 0) ++first;
      }
    }
  }

  std::string path_;
  Descriptor fd_;
  bool direct_;
};

class LocalReadFile : public ReadFile {
 public:
  // Without O_NONBLOCK, opening a named pipe by mistake would hang.
  explicit LocalReadFile(const std::string& path) : path_(path), fd_(path, O_RDONLY | O_NONBLOCK, "open") {
    struct stat status {};
    if (fstat(fd_.get(), &status) != 0) fail_io("examine", path);
    if (!S_ISREG(status.st_mode)) fail("cannot read {}: it is not a regular file", path);
    size_ = status.st_size;
    started_direct_ = fd_.set_direct(size_ >= kSmallestDirectFile);
  }

  uint64_t size() const override { return size_; }

  ConstBytes read(uint64_t offset, size_t size, Buffer& scratch) const override {
    const size_t lead = offset % kDirectAlignment;
    const size_t span = round_up(lead + size, kDirectAlignment);
    if (scratch.size() < span) scratch = Buffer(span);
    bool may_fall_back = started_direct_;
    for (size_t done = 0; done < lead + size;) {
      const ssize_t got = pread(fd_.get(), scratch.data() + done, span - done, offset - lead + done);
      if (got > 0) {
        done += got;
      } else if (got == 0) {
        fail("cannot read {}: it became shorter while it was open", path_);
      } else if (errno == EINVAL && may_fall_back) {
        may_fall_back = fd_.set_direct(false);
      } else if (errno != EINTR) {
        fail_io("read", path_);
      }
    }
    return scratch.bytes().subspan(lead, size);
  }

 private:
  static constexpr uint64_t kSmallestDirectFile = 16 << 20;

  std::string path_;
  Descriptor fd_;
  uint64_t size_ = 0;
  bool started_direct_ = false;
};

// A forked child shares its parent's flock, so a data-loading worker that outlived a killed trainer would
// lock out the restart. A mapping keeps the file open, and so locked, just as a descriptor does, but can be
// kept from children.
class LocalLock : public Lock {
 public:
  explicit LocalLock(const std::string& path) : fd_(path, O_RDWR | O_CREAT, "create") {}
  ~LocalLock() override {
    if (mapping_ != MAP_FAILED && getpid() == owner_) munmap(mapping_, 1);
  }

  // Returns 0 or errno.
  int acquire() {
    if (flock(fd_.get(), LOCK_EX | LOCK_NB) != 0) return errno;
    mapping_ = mmap(nullptr, 1, PROT_NONE, MAP_PRIVATE, fd_.get(), 0);
    if (mapping_ != MAP_FAILED && madvise(mapping_, 1, MADV_DONTFORK) == 0) fd_.close();
    return 0;
  }

 private:
  Descriptor fd_;
  void* mapping_ = MAP_FAILED;
  pid_t owner_ = getpid();
};

class LocalStorage : public Storage {
 public:
  bool renames() const override { return true; }

  std::unique_ptr<WriteFile> create(const std::string& path) override {
    return std::make_unique<LocalWriteFile>(path);
  }

  std::unique_ptr<ReadFile> open(const std::string& path) override {
    return std::make_unique<LocalReadFile>(path);
  }

  std::vector<Listed> list(const std::string& folder) override {
    std::vector<Listed> entries;
    std::error_code error;
    for (fs::directory_iterator it(folder, error), end; !error && it != end; it.increment(error)) {
      struct stat status {};
      std::error_code ignored;
      const bool is_link = it->is_symlink(ignored);
      if (stat(it->path().c_str(), &status) == 0) {
        const int64_t modified_ns =
            std::clamp<int64_t>(status.st_mtim.tv_sec, 0, kLastSecond) * 1'000'000'000 +
            status.st_mtim.tv_nsec;
        entries.push_back(
            {it->path().filename(), S_ISDIR(status.st_mode), uint64_t(status.st_size), is_link, modified_ns});
      } else if (errno != ENOENT) {
        fail_io("examine", it->path());
      } else if (is_link) {
        entries.push_back({it->path().filename(), true, 0, true});
      }
    }
    if (error && error.value() != ENOENT) fail_io("list", folder, error.value());
    return entries;
  }

  void make_folder(const std::string& folder) override {
    fs::path path = fs::absolute(folder);
    if (!path.has_filename()) path = path.parent_path();
    std::error_code ignored;
    if (fs::is_directory(path, ignored)) return;
    make_folder(path.parent_path());
    if (mkdir(path.c_str(), 0777) != 0) {
      const int code = errno;
      if (!fs::is_directory(path, ignored)) fail_io("make the folder", path, code);
    }
    sync_folder(path.parent_path());
  }

  void sync_folder(const std::string& folder) override {
    const Descriptor fd(folder, O_RDONLY | O_DIRECTORY, "open the folder");
    // EINVAL comes from network file systems that have no such operation and need none.
    if (fsync(fd.get()) != 0 && errno != EINVAL) fail_io("sync the folder", folder);
  }

  void rename(const std::string& from, const std::string& to) override {
    if (::rename(from.c_str(), to.c_str()) != 0) fail_io("rename " + from + " to", to);
  }

  void remove_file(const std::string& path) override {
    if (unlink(path.c_str()) != 0 && errno != ENOENT) fail_io("remove", path);
  }

  bool remove_folder(const std::string& folder) override {
    if (rmdir(folder.c_str()) == 0 || errno == ENOENT) return true;
    if (errno != ENOTEMPTY && errno != EEXIST) fail_io("remove the folder", folder);
    return false;
  }

  std::unique_ptr<Lock> lock(const std::string& path) override {
    auto lock = std::make_unique<LocalLock>(path);
    const int code = lock->acquire();
    if (code == 0) return lock;
    if (code == ENOSYS || code == ENOLCK || code == EOPNOTSUPP) return nullptr;
    if (code != EWOULDBLOCK) fail_io("lock", path, code);
    fail("cannot write to {}: another writer is using it; close that one or choose another folder",
         fs::path(path).parent_path().string());
  }
};

}  // namespace

std::shared_ptr<Storage> local_storage() {
  return std::make_shared<LocalStorage>();
}

}  // namespace tidemill::store

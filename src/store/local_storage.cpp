// Storage on a POSIX file system. Large transfers use direct I/O, which saves a copy and keeps checkpoints
// from pushing training data out of the page cache; wherever that is refused, they quietly go buffered.
#include <dirent.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <system_error>

#include "base/fail.h"
#include "store/descriptor.h"
#include "store/local_write_file.h"
#include "store/names.h"
#include "store/storage.h"

namespace tidemill::store {
namespace {

namespace fs = std::filesystem;

// Of those whose nanoseconds fit in 64 bits.
constexpr int64_t kLastSecond = INT64_MAX / 1'000'000'000 - 1;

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
  explicit LocalLock(const std::string& path) : fd_(path, O_RDWR, "open") {}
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
    return std::make_unique<LocalWriteFile>(path, O_EXCL);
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
      } else if (const int code = errno; is_link || it->is_directory(ignored)) {
        // A loop or a dead mount troubles only whoever looks inside, not the entries beside it.
        entries.push_back({it->path().filename(), true, 0, is_link});
      } else if (code != ENOENT && code != ESTALE) {
        fail_io("examine", it->path(), code);
      }
    }
    if (error && error.value() != ENOENT && error.value() != ESTALE) fail_io("list", folder, error.value());
    return entries;
  }

  // A run may keep thousands, so this asks nothing about an entry that the listing already tells.
  std::vector<Listed> list_folders(const std::string& folder) override {
    const std::unique_ptr<DIR, int (*)(DIR*)> listing(opendir(folder.c_str()), closedir);
    std::vector<Listed> folders;
    while (const dirent* entry = listing ? (errno = 0, readdir(listing.get())) : nullptr) {
      const std::string_view name = entry->d_name;
      if (name == "." || name == "..") continue;
      std::error_code ignored;
      const bool is_link =
          entry->d_type == DT_UNKNOWN ? fs::is_symlink(join(folder, name), ignored) : entry->d_type == DT_LNK;
      struct stat status {};
      if (entry->d_type == DT_DIR ||
          (entry->d_type != DT_REG &&
           (stat(join(folder, name).c_str(), &status) != 0 || S_ISDIR(status.st_mode)))) {
        folders.push_back({std::string(name), true, 0, is_link});
      }
    }
    if (errno != 0 && errno != ENOENT) fail_io("list", folder);
    return folders;
  }

  bool exists(const std::string& path) override {
    struct stat status {};
    if (lstat(path.c_str(), &status) == 0) return true;
    if (errno != ENOENT && errno != ESTALE) fail_io("examine", path);
    return false;
  }

  // The time alone may be too coarse.
  uint64_t stamp(const std::string& folder) override {
    struct stat status {};
    if (stat(folder.c_str(), &status) != 0) return 0;
    const std::array<int64_t, 4> facts = {status.st_mtim.tv_sec, status.st_mtim.tv_nsec, status.st_size,
                                          int64_t(status.st_nlink)};
    return XXH3_64bits(facts.data(), sizeof facts);
  }

  size_t most_open_files() const override {
    rlimit limit{};
    getrlimit(RLIMIT_NOFILE, &limit);
    return std::clamp<rlim_t>(limit.rlim_cur / 8, 1, 128);
  }

  void overwrite(const std::string& path, std::string_view contents) override {
    const ConstBytes bytes = std::as_bytes(std::span(contents));
    LocalWriteFile file(path, O_TRUNC);
    file.append({&bytes, 1});
    file.close();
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
    // Network file systems and mounted buckets may have no such operation, and need none.
    if (fsync(fd.get()) != 0 && errno != EINVAL && !is_unsupported(errno)) fail_io("sync the folder", folder);
  }

  void rename(const std::string& from, const std::string& to) override {
    if (::rename(from.c_str(), to.c_str()) == 0) return;
    const int code = errno;
    // gcsfuse says EMFILE of a folder with more files than its --rename-dir-limit.
    fail_io("rename " + from + " to", to,
            code == EXDEV || code == EINVAL || code == EMFILE ? EOPNOTSUPP : code);
  }

  void remove_file(const std::string& path) override {
    if (unlink(path.c_str()) == 0 || errno == ENOENT) return;
    if (const int code = errno; is_unsupported(code)) {
      fail("cannot remove {}: {}; if this is a mounted bucket, allow deletes (--allow-delete for Mountpoint)",
           path, std::generic_category().message(code));
    }
    fail_io("remove", path);
  }

  bool remove_folder(const std::string& folder) override {
    if (rmdir(folder.c_str()) == 0 || errno == ENOENT) return true;
    if (errno != ENOTEMPTY && errno != EEXIST) fail_io("remove the folder", folder);
    return false;
  }

  std::unique_ptr<Lock> lock(const std::string& path) override {
    std::unique_ptr<LocalLock> lock;
    try {
      // Made apart, because a mounted bucket lets nobody else use a file while its creator has it open.
      if (!exists(path)) Descriptor(path, O_WRONLY | O_CREAT, "create").close();
      lock = std::make_unique<LocalLock>(path);
    } catch (const Unsupported&) {
      return nullptr;
    }
    const int code = lock->acquire();
    if (code == 0) return lock;
    if (code == ENOLCK || code == EINVAL || is_unsupported(code)) return nullptr;
    if (code != EWOULDBLOCK) fail_io("lock", path, code);
    fail<Locked>("cannot write to {}: another writer is using it; close that one or choose another folder",
                 folder_of(path));
  }
};

}  // namespace

std::shared_ptr<Storage> local_storage() {
  return std::make_shared<LocalStorage>();
}

}  // namespace tidemill::store

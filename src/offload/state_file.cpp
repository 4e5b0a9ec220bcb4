#include "offload/state_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <filesystem>
#include <set>
#include <system_error>

#include "base/fail.h"
#include "base/first_error.h"
#include "base/mutex.h"
#include "store/names.h"

namespace tidemill::offload {
namespace {

std::string text_of(int code) {
  return std::generic_category().message(code);
}

// Python need not destroy its objects before it exits, and these files are too large to leave behind.
class RemovedAtExit {
 public:
  static void add(const std::string& path) {
    RemovedAtExit& all = of_this_process();
    const MutexLock lock(all.mutex_);
    all.paths_.insert(path);
  }

  static void forget(const std::string& path) {
    RemovedAtExit& all = of_this_process();
    const MutexLock lock(all.mutex_);
    all.paths_.erase(path);
  }

  static void remove_all() {
    RemovedAtExit& all = of_this_process();
    const MutexLock lock(all.mutex_);
    for (const std::string& path : all.paths_) unlink(path.c_str());
  }

 private:
  // A forked child starts a list of its own. None is ever freed, since threads may outlast the exit handlers.
  static RemovedAtExit& of_this_process() {
    static std::atomic<RemovedAtExit*> latest = nullptr;
    [[maybe_unused]] static const int registered = std::atexit(remove_all);
    RemovedAtExit* found = latest;
    while (found == nullptr || found->process_ != getpid()) {
      auto made = std::make_unique<RemovedAtExit>();
      if (latest.compare_exchange_strong(found, made.get())) found = made.release();
    }
    return *found;
  }

  const pid_t process_ = getpid();
  Mutex mutex_;
  std::set<std::string> paths_ GUARDED_BY(mutex_);
};

// Throws store::Locked if the file's run is alive.
void clear_if_abandoned(store::Storage& storage, const std::string& path) {
  const std::unique_ptr<store::Lock> lock = storage.lock(path);
  if (!lock) return;  // Without locks there is no telling.
  // A data-loading worker that outlived its run still has the file open, which would keep the space taken.
  struct stat status {};
  std::error_code ignored;
  if (lstat(path.c_str(), &status) == 0 && status.st_nlink == 1)
    std::filesystem::resize_file(path, 0, ignored);
  storage.remove_file(path);
}

}  // namespace

StateFile::StateFile(const std::string& folder)
    : folder_(std::filesystem::absolute(folder)),
      path_(store::join(folder_, store::offload_file_name())),
      process_(getpid()) {
  try {
    claim();
  } catch (const store::Locked&) {
    remove();
    fail(
        "cannot offload to {}: another run is using it; stop that run (or delete its Engine and wait for its "
        "saves), or give each its own folder",
        folder_);
  } catch (const Error& error) {
    remove();
    fail("cannot offload to {}: {}; choose a folder on a local drive that you can write to", folder_,
         error.what());
  }
}

// Locking comes before looking, so of two runs that start together at least one sees the other.
void StateFile::claim() {
  const auto storage = store::local_storage();
  storage->make_folder(folder_);
  fd_ = open(path_.c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
  if (fd_ < 0) fail("cannot create a file in it: {}", text_of(errno));
  RemovedAtExit::add(path_);
  lock_ = storage->lock(path_);
  for (const store::Listed& file : storage->list(folder_)) {
    if (store::is_offload_file(file) && file.name != store::name_of(path_)) {
      clear_if_abandoned(*storage, store::join(folder_, file.name));
    }
  }
  // A file system that refuses this goes through the page cache.
  fcntl(fd_, F_SETFL, O_DIRECT);
}

StateFile::~StateFile() {
  if (getpid() == process_) remove();
}

void StateFile::remove() {
  if (fd_ < 0) return;
  shrink(0);  // Forked children may have it open.
  close(fd_);
  unlink(path_.c_str());
  RemovedAtExit::forget(path_);
}

uint64_t StateFile::free_bytes() const {
  struct statvfs status {};
  if (fstatvfs(fd_, &status) != 0 || status.f_blocks == 0) return UINT64_MAX;
  return uint64_t{status.f_bavail} * status.f_frsize;
}

int StateFile::grow(uint64_t from, uint64_t to) {
  if (from == to) return 0;
  int code = 0;
  do {
    code = fallocate(fd_, 0, from, to - from) == 0 ? 0 : errno;
  } while (code == EINTR);
  if (code == EOPNOTSUPP || code == ENOSYS) code = ftruncate(fd_, to) == 0 ? 0 : errno;
  if (code != 0) shrink(from);
  return code;
}

void StateFile::shrink(uint64_t to) {
  // If this fails, the file only keeps space that it no longer needs.
  [[maybe_unused]] const int ignored = ftruncate(fd_, to);
}

template <typename Call>
void StateFile::transfer(std::string_view verb, size_t size, const Call& call) const {
  if (getpid() != process_) fail("cannot {} the state in {} from a forked process", verb, folder_);
  bool may_fall_back = true;
  for (size_t done = 0; done < size;) {
    const ssize_t moved = call(done);
    const int code = errno;
    if (moved > 0) {
      done += moved;
    } else if (moved == 0) {
      fail_to(verb, "its file has been cut short");
    } else if (code == EINVAL && done == 0 && std::exchange(may_fall_back, false)) {
      fcntl(fd_, F_SETFL, 0);
    } else if (code != EINTR) {
      fail_to(verb, text_of(code));
    }
  }
}

void StateFile::read(uint64_t offset, Bytes to) const {
  transfer("read", to.size(), [&](size_t done) -> ssize_t {
    if (done % store::kDirectAlignment != 0 && lseek(fd_, 0, SEEK_END) < off_t(offset + to.size())) return 0;
    return pread(fd_, to.data() + done, to.size() - done, offset + done);
  });
}

void StateFile::write(uint64_t offset, ConstBytes from) {
  transfer("write", from.size(),
           [&](size_t done) { return pwrite(fd_, from.data() + done, from.size() - done, offset + done); });
}

void StateFile::fail_to(std::string_view verb, std::string_view cause) const {
  fail(
      "cannot {} the offloaded state in {}: {}; check that the drive is healthy and has room, and that "
      "nothing "
      "else changes that folder, then start the run again from its last checkpoint",
      verb, folder_, cause);
}

void remove_state_files() {
  RemovedAtExit::remove_all();
}

void clear_abandoned_state_files(const std::string& folder) {
  const auto storage = store::local_storage();
  // Any of these may fail: the file may be a live run's, or another rank may be clearing it just now.
  FirstError ignored;
  ignored.attempt([&] {
    for (const store::Listed& file : storage->list(folder)) {
      if (!store::is_offload_file(file)) continue;
      ignored.attempt([&] { clear_if_abandoned(*storage, store::join(folder, file.name)); });
    }
  });
}

uint64_t state_file_bytes(const std::string& folder) {
  uint64_t bytes = 0;
  for (const store::Listed& file : store::local_storage()->list(folder)) {
    if (store::is_offload_file(file)) bytes += file.size;
  }
  return bytes;
}

}  // namespace tidemill::offload

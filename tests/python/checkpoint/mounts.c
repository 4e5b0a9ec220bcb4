// LD_PRELOAD: imitates the limits of some file systems, for paths that hold a folder with one of these names.
//   gcsfuse     renames files, but only empty folders
//   mountpoint  has no rename, flock, rmdir or fsync of a folder, and opens no existing file for writing
//   nfs         grants every flock, as it does to processes on different nodes
//   smb         denies every later open of a file that is locked
// It also imitates a slow ext4 disk, for paths that hold `disk-` and one of these, and counts its calls.
//   plain        takes anything
//   unallocated  has no fallocate
//   buffered     accepts O_DIRECT, and then refuses such writes
//   bad-write    fails one write
//   bad-sync     fails the first sync, and so reports a lost write once, as Linux does
//   fuse         says that it is not ext4
#define _GNU_SOURCE
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/vfs.h>
#include <unistd.h>

static int smb_locked;
static atomic_int direct, in_flight;
atomic_int overlapping_writes, early_syncs;

static int refuse(int code) {
  errno = code;
  return -1;
}

static int is_on(int fd, const char* mount) {
  char link[64], path[4096] = "";
  snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
  return readlink(link, path, sizeof path - 1) > 0 && strstr(path, mount);
}

static int has_entries(const char* path) {
  DIR* folder = opendir(path);
  int count = 0;
  while (folder && readdir(folder)) ++count;
  if (folder) closedir(folder);
  return count > 2;
}

int rename(const char* from, const char* to) {
  if (strstr(from, "/mountpoint/")) return refuse(ENOSYS);
  if (strstr(from, "/gcsfuse/") && has_entries(from)) return refuse(EMFILE);
  return renameat(AT_FDCWD, from, AT_FDCWD, to);
}

int rmdir(const char* path) {
  const int result = unlinkat(AT_FDCWD, path, AT_REMOVEDIR);  // A folder goes with its last file.
  return strstr(path, "/mountpoint/") ? refuse(EPERM) : result;
}

int flock(int fd, int how) {
  if (is_on(fd, "/mountpoint/")) return refuse(ENOSYS);
  smb_locked |= is_on(fd, "/smb/");
  return is_on(fd, "/nfs/") ? 0 : syscall(SYS_flock, fd, how);
}

int fsync(int fd) {
  struct stat status;
  if (is_on(fd, "/mountpoint/") && fstat(fd, &status) == 0 && S_ISDIR(status.st_mode))
    return refuse(EOPNOTSUPP);
  return syscall(SYS_fsync, fd);
}

int open(const char* path, int flags, ...) {
  va_list rest;
  va_start(rest, flags);
  const int mode = flags & O_CREAT ? va_arg(rest, int) : 0;
  va_end(rest);
  if (strstr(path, "/mountpoint/") && (flags & O_ACCMODE) != O_RDONLY && access(path, F_OK) == 0)
    return refuse(EPERM);
  if (smb_locked && strstr(path, "/smb/") && strstr(path, "/.lock")) return refuse(EACCES);
  return openat(AT_FDCWD, path, flags, mode);
}

int fstatfs(int fd, struct statfs* status) {
  const int result = syscall(SYS_fstatfs, fd, status);
  if (is_on(fd, "/disk-")) status->f_type = is_on(fd, "/disk-fuse/") ? 0 : EXT4_SUPER_MAGIC;
  return result;
}

int fcntl(int fd, int command, ...) {
  va_list rest;
  va_start(rest, command);
  const long argument = va_arg(rest, long);
  va_end(rest);
  if (command != F_SETFL || !is_on(fd, "/disk-")) return syscall(SYS_fcntl, fd, command, argument);
  direct = (argument & O_DIRECT) != 0;
  return 0;
}

int fallocate(int fd, int mode, off_t offset, off_t size) {
  if (is_on(fd, "/disk-unallocated/")) return refuse(EOPNOTSUPP);
  return is_on(fd, "/disk-") ? ftruncate(fd, offset + size) : syscall(SYS_fallocate, fd, mode, offset, size);
}

ssize_t pwritev(int fd, const struct iovec* parts, int count, off_t offset) {
  if (is_on(fd, "/disk-") && parts[0].iov_len > 1 << 20) {
    const int refused = direct && is_on(fd, "/disk-buffered/");
    overlapping_writes += in_flight++ > 0;
    usleep(30000);
    --in_flight;
    if (refused) return refuse(EINVAL);
    if (is_on(fd, "/disk-bad-write/") && offset == 2 * parts[0].iov_len) return refuse(EIO);
  }
  return pwritev2(fd, parts, count, offset, 0);
}

int fdatasync(int fd) {
  if (!is_on(fd, "/disk-")) return syscall(SYS_fdatasync, fd);
  return early_syncs++ == 0 && is_on(fd, "/disk-bad-sync/") ? refuse(EIO) : 0;
}

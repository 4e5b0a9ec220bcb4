#include "store/local_write_file.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/uio.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <climits>
#include <system_error>

#include "base/parallel.h"

namespace tidemill::store {
namespace {

constexpr size_t kMostWritesInFlight = 4;
// Smaller blocks do better together, as one request.
constexpr size_t kSmallestSeparateWrite = size_t{1} << 20;
// A disk with a write cache, as most virtual disks have, may do nearly all its work when it is told to sync.
constexpr uint64_t kBytesBeforeFirstSync = uint64_t{32} << 20;
constexpr uint64_t kBytesBetweenSyncs = uint64_t{128} << 20;
// It may take no writes meanwhile, so it is not told while they queue up, which an append of this size shows.
constexpr uint64_t kBacklogBytes = uint64_t{32} << 20;

// These two reserve space without writing zeros to it, and can sync a file any number of times.
bool is_on_local_disk(const Descriptor& fd) {
  struct statfs status {};
  return fstatfs(fd.get(), &status) == 0 &&
         (status.f_type == EXT4_SUPER_MAGIC || status.f_type == XFS_SUPER_MAGIC);
}

bool is_aligned(ConstBytes block) {
  return (reinterpret_cast<uintptr_t>(block.data()) | block.size()) % kDirectAlignment == 0;
}

}  // namespace

LocalWriteFile::LocalWriteFile(const std::string& path, int flags)
    : path_(path),
      fd_(path, O_WRONLY | O_CREAT | flags, "create"),
      on_local_disk_(is_on_local_disk(fd_)),
      direct_(fd_.set_direct(true)) {}

void LocalWriteFile::append(std::span<const ConstBytes> blocks) {
  const uint64_t start = size_;
  const auto unaligned = std::ranges::find_if_not(blocks, is_aligned);
  write({blocks.begin(), unaligned});
  if (unaligned != blocks.end()) {
    if (direct_) direct_ = fd_.set_direct(false);
    write({unaligned, blocks.end()});
  }
  const uint64_t due =
      size_at_last_sync_ == 0 ? kBytesBeforeFirstSync : size_at_last_sync_ + kBytesBetweenSyncs;
  if (on_local_disk_ && size_ >= due && size_ - start < kBacklogBytes) sync_in_background();
}

void LocalWriteFile::write(std::span<const ConstBytes> blocks) {
  std::vector<uint64_t> offsets;
  uint64_t end = size_;
  for (const ConstBytes block : blocks) offsets.push_back(std::exchange(end, end + block.size()));

  // The kernel lets one write at a time make a file longer, so the space comes first. Reserving no more than
  // these blocks fill takes no room from another writer, and leaves nothing to cut off.
  if (on_local_disk_ && direct_ && blocks.size() > 1 &&
      end - size_ >= blocks.size() * kSmallestSeparateWrite &&
      fallocate(fd_.get(), 0, off_t(size_), off_t(end - size_)) == 0) {
    parallel_for(blocks.size(), kMostWritesInFlight,
                 [&](size_t item, size_t) { write_at(offsets[item], blocks.subspan(item, 1)); });
  } else {
    write_at(size_, blocks);
  }
  size_ = end;
}

void LocalWriteFile::write_at(uint64_t offset, std::span<const ConstBytes> blocks) {
  std::vector<iovec> parts;
  for (const ConstBytes block : blocks) {
    if (!block.empty()) parts.push_back({const_cast<std::byte*>(block.data()), block.size()});
  }
  for (size_t first = 0; first < parts.size();) {
    const bool was_direct = direct_;
    ssize_t done =
        pwritev(fd_.get(), &parts[first], std::min<size_t>(parts.size() - first, IOV_MAX), off_t(offset));
    if (done < 0 && errno == EINVAL && was_direct) {
      direct_ = fd_.set_direct(false);
    } else if (done < 0 && errno != EINTR) {
      fail_io("write", path_);
    }
    while (done > 0) {
      iovec& part = parts[first];
      const size_t taken = std::min<size_t>(done, part.iov_len);
      part = {static_cast<char*>(part.iov_base) + taken, part.iov_len - taken};
      offset += taken;
      done -= taken;
      if (part.iov_len == 0) ++first;
    }
  }
}

void LocalWriteFile::sync_in_background() {
  if (sync_.valid()) {
    if (sync_.wait_for(std::chrono::seconds(0)) != std::future_status::ready) return;
    sync_.get();
  }
  size_at_last_sync_ = size_;
  try {
    sync_ = std::async(std::launch::async, [this] {
      if (fdatasync(fd_.get()) != 0) fail_io("sync", path_);
    });
  } catch (const std::system_error&) {
    // With no thread to spare, `finish` does all the syncing.
  }
}

void LocalWriteFile::finish() {
  if (sync_.valid()) sync_.get();
  if (fsync(fd_.get()) != 0) fail_io("sync", path_);
  close();
}

void LocalWriteFile::close() {
  if (sync_.valid()) sync_.get();
  if (fd_.close() != 0 && errno != EINTR) fail_io("close", path_);
}

}  // namespace tidemill::store

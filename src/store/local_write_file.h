// Writes a file on a POSIX file system. Aligned blocks use direct I/O where it is allowed.
//
// On a local disk, the blocks of one append are written at once, and what has been written is synced in the
// background, so that `finish` has little left to wait for. Elsewhere the writes are strictly in order and
// only `finish` syncs: a mounted bucket refuses any other order, and ends its upload at the first sync.
#pragma once

#include <atomic>
#include <future>

#include "store/descriptor.h"
#include "store/storage.h"

namespace tidemill::store {

class LocalWriteFile : public WriteFile {
 public:
  // `flags` say what to do about an existing file: O_EXCL or O_TRUNC.
  LocalWriteFile(const std::string& path, int flags);

  void append(std::span<const ConstBytes> blocks) override;
  void finish() override;
  // Instead of `finish`, for a file that need not be durable.
  void close();

 private:
  void write(std::span<const ConstBytes> blocks);
  void write_at(uint64_t offset, std::span<const ConstBytes> blocks);
  void sync_in_background();

  const std::string path_;
  Descriptor fd_;
  const bool on_local_disk_;
  std::atomic<bool> direct_;
  uint64_t size_ = 0;
  uint64_t size_at_last_sync_ = 0;
  // Linux reports a lost write to one sync only, so a failure stays here. Destroyed first, which waits.
  std::shared_future<void> sync_;
};

}  // namespace tidemill::store

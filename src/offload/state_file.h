// The one file that a run keeps in an offload folder. It has a random name, so no two runs ever write to the
// same one, and it is locked while its run lives, so the next run can tell whether it was left behind. It is
// removed with this object, or when the process exits. Any thread may call; a forked child is refused.
#pragma once

#include <sys/types.h>

#include <memory>
#include <string>

#include "base/buffer.h"
#include "store/storage.h"

namespace tidemill::offload {

class StateFile {
 public:
  // Makes the folder, and clears the files of runs that were killed. Throws if a live run is using it.
  explicit StateFile(const std::string& folder);
  StateFile(const StateFile&) = delete;
  StateFile& operator=(const StateFile&) = delete;
  ~StateFile();

  // Of the file system. UINT64_MAX if it does not say.
  uint64_t free_bytes() const;
  // Takes the space between the two sizes from the file system. Returns 0, or errno.
  int grow(uint64_t from, uint64_t to);
  void shrink(uint64_t to);

  // Addresses, offsets and sizes are multiples of store::kDirectAlignment.
  void read(uint64_t offset, Bytes to) const;
  void write(uint64_t offset, ConstBytes from);

  // Never throws CorruptionError, which would make a restore blame the checkpoint.
  [[noreturn]] void fail_to(std::string_view verb, std::string_view cause) const;
  const std::string& folder() const { return folder_; }

 private:
  void claim();
  void remove();
  template <typename Call>
  void transfer(std::string_view verb, size_t size, const Call& call) const;

  const std::string folder_;
  const std::string path_;
  const pid_t process_;
  int fd_ = -1;
  std::unique_ptr<store::Lock> lock_;
};

// The bytes of the state files in a folder, which a new run clears unless their own run is alive.
uint64_t state_file_bytes(const std::string& folder);

// Removes those whose run is no longer alive. What cannot be removed is left for StateFile to report.
void clear_abandoned_state_files(const std::string& folder);

// For a process that is about to end without running its exit handlers.
void remove_state_files();

}  // namespace tidemill::offload

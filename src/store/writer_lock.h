// The right to write in a folder, held until destroyed. Any thread may call `check`.
//
// Where the storage has a lock, a second writer is refused. But an object store has none, and on NFS or
// Lustre it may reach only this node. So each writer also puts a random token in the lock file, and the
// newest wins.
#pragma once

#include <atomic>
#include <memory>
#include <string>

#include "store/storage.h"

namespace tidemill::store {

class WriterLock {
 public:
  // Throws if another writer holds the storage's lock.
  WriterLock(std::shared_ptr<Storage> storage, const std::string& folder);

  // Throws if another writer has taken over, and ever after. So whatever was seen in the folder before a
  // check that passed is not a later writer's, and whatever was done before it, every later writer sees.
  void check();

 private:
  void write_token();
  bool token_is_ours();

  const std::shared_ptr<Storage> storage_;
  const std::string path_;
  const std::unique_ptr<Lock> held_;
  std::string token_;  // Empty if the lock alone is enough.
  std::atomic<bool> lost_ = false;
};

}  // namespace tidemill::store

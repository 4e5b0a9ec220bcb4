// All of the store's I/O passes through this interface: a local file system, an object store, or a test's
// failing disk. Any thread may call a Storage; paths are joined with "/". Failures throw Error.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "base/buffer.h"
#include "tidemill/error.h"

namespace tidemill::store {

class NotFound : public Error {
 public:
  using Error::Error;
};

// The file system has no such operation, as a mounted bucket has no renames.
class Unsupported : public Error {
 public:
  using Error::Error;
};

// Another holds the lock.
class Locked : public Error {
 public:
  using Error::Error;
};

class Denied : public Error {
 public:
  using Error::Error;
};

class OutOfDescriptors : public Error {
 public:
  using Error::Error;
};

// Blocks whose address and size are multiples of this can go to a disk without passing the page cache.
inline constexpr size_t kDirectAlignment = 4096;

// Written front to back by one thread at a time. Destroying it before `finish` abandons it.
class WriteFile {
 public:
  virtual ~WriteFile() = default;
  // Before the first append: the file will be no longer than this. An object store sizes its parts by it.
  virtual void expect_at_most(uint64_t /*bytes*/) {}
  virtual void append(std::span<const ConstBytes> blocks) = 0;
  // The contents are durable on return. The name is not until its folder is synced.
  virtual void finish() = 0;
};

// Any number of threads may read at once, each with its own scratch.
class ReadFile {
 public:
  virtual ~ReadFile() = default;
  virtual uint64_t size() const = 0;
  // Returns the bytes, somewhere in `scratch`, which grows as needed. The range is within size().
  virtual ConstBytes read(uint64_t offset, size_t size, Buffer& scratch) const = 0;
};

// Held until destroyed.
class Lock {
 public:
  virtual ~Lock() = default;
};

struct Listed {
  std::string name;
  bool is_folder = false;
  uint64_t size = 0;
  // The other fields describe what it leads to. A link that leads nowhere counts as a folder.
  bool is_link = false;
  int64_t modified_ns = 0;  // Since 1970. 0 on an object store.
};

class Storage {
 public:
  virtual ~Storage() = default;

  // False for object stores. There a file appears whole, when finished, and `rename` is never called.
  // A mounted bucket says true, and its `rename` throws Unsupported.
  virtual bool renames() const = 0;

  // The path is new, or else this is an object store, where it is replaced.
  virtual std::unique_ptr<WriteFile> create(const std::string& path) = 0;
  // Throws NotFound.
  virtual std::unique_ptr<ReadFile> open(const std::string& path) = 0;
  // Empty if there is no such folder.
  virtual std::vector<Listed> list(const std::string& folder) = 0;

  // Only the folders among them, which may lack sizes and times.
  virtual std::vector<Listed> list_folders(const std::string& folder);
  // Of a file, a folder or a link.
  virtual bool exists(const std::string& path);
  // Changes when an entry is added to the folder or removed, if the storage can tell.
  virtual uint64_t stamp(const std::string& /*folder*/) { return 0; }
  // How many files one reader may hold open.
  virtual size_t most_open_files() const { return SIZE_MAX; }

  // Writes a small file in place, neither atomically nor durably. Other hosts see it on return.
  virtual void overwrite(const std::string& path, std::string_view contents);
  // With its parents, durably.
  virtual void make_folder(const std::string& folder) = 0;
  virtual void sync_folder(const std::string& folder) = 0;
  virtual void rename(const std::string& from, const std::string& to) = 0;
  // A file that is already gone is no error.
  virtual void remove_file(const std::string& path) = 0;
  // Leaves a folder that is not empty, and returns false.
  virtual bool remove_folder(const std::string& folder) = 0;

  // Throws Locked if another writer holds it. Null if the storage has no locks.
  virtual std::unique_ptr<Lock> lock(const std::string& /*path*/) { return nullptr; }
};

std::shared_ptr<Storage> local_storage();

inline void write_whole(Storage& storage, const std::string& path, std::string_view contents) {
  const ConstBytes bytes = std::as_bytes(std::span(contents));
  const auto file = storage.create(path);
  file->expect_at_most(bytes.size());
  file->append({&bytes, 1});
  file->finish();
}

}  // namespace tidemill::store

// A Storage in memory, without locks, that can fail at any operation, and can show what a power cut would
// leave: a file's contents only once it is finished, and a change of names only once its folder is synced.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstring>
#include <functional>
#include <map>
#include <mutex>
#include <random>

#include "store/storage.h"

namespace tidemill::testing {

class MemoryStorage : public store::Storage {
 public:
  enum class Kind {
    kFileSystem,
    kObjectStore,  // Everything that is finished is durable.
    kBareMount,    // A file system that neither renames nor overwrites.
  };

  explicit MemoryStorage(Kind kind = Kind::kFileSystem) : kind_(kind), renames_(kind != Kind::kObjectStore) {}

  // Called before each operation, on the thread that asked for it. It may throw or block.
  std::function<void(std::string_view operation)> before;
  std::atomic<uint64_t> bytes_read = 0;
  std::atomic<uint64_t> entries_listed = 0;
  std::atomic<size_t> open_files = 0;
  std::string read_only;          // A folder in which nothing can be created, renamed or removed.
  size_t descriptors = SIZE_MAX;  // How many files can be open for reading.

  // With seed 0 all that was not synced is lost; otherwise each unsynced name survives by chance.
  std::shared_ptr<MemoryStorage> after_power_cut(unsigned seed) {
    const std::lock_guard lock(mutex_);
    std::mt19937 random(seed);
    auto copy = std::make_shared<MemoryStorage>(kind_);
    // Each node is where it is now or where it was at the last sync, so a rename is atomic.
    std::map<const Node*, bool> current;
    copy->root_ = survivor(*root_, [&](const NodePointer& node) {
      const Node* mover = node.get();
      while (mover->replaced_by) mover = mover->replaced_by.get();
      return current.try_emplace(mover, !renames_ || (seed != 0 && random() % 2 == 0)).first->second;
    });
    copy->clock_ = clock_;
    return copy;
  }

  std::string& contents(const std::string& path) { return find(path)->data; }

  bool renames() const override { return renames_; }

  std::unique_ptr<store::WriteFile> create(const std::string& path) override {
    const auto lock = begin("create");
    check_writable(path);
    if (renames_ && find(path)) throw Error("file exists: " + path);
    auto node = std::make_shared<Node>();
    node->modified = ++clock_;
    if (renames_) slot(path) = node;
    return std::make_unique<Writing>(*this, path, node);
  }

  std::unique_ptr<store::ReadFile> open(const std::string& path) override {
    const auto lock = begin("open");
    const NodePointer node = find(path);
    if (!node) throw store::NotFound("no file " + path);
    if (open_files >= descriptors) throw store::OutOfDescriptors("too many open files");
    return std::make_unique<Reading>(*this, node);
  }

  std::vector<store::Listed> list(const std::string& folder) override {
    const auto lock = begin("list");
    std::vector<store::Listed> entries;
    if (const NodePointer node = find(folder)) {
      for (const auto& [name, child] : node->names)
        entries.push_back({name, child->is_folder, child->data.size(), false, child->modified});
    }
    entries_listed += entries.size();
    return entries;
  }

  bool exists(const std::string& path) override {
    const auto lock = begin("exists");
    return find(path) != nullptr;
  }

  void overwrite(const std::string& path, std::string_view contents) override {
    const auto lock = begin("overwrite");
    if (kind_ == Kind::kBareMount && find(path)) throw store::Unsupported("cannot overwrite " + path);
    (slot(path) = std::make_shared<Node>())->data = contents;
  }

  void make_folder(const std::string& folder) override {
    const auto lock = begin("make_folder");
    make_with_parents(folder);
  }

  void sync_folder(const std::string& folder) override {
    const auto lock = begin("sync_folder");
    if (!renames_) return;
    if (!find(folder)) throw store::NotFound("no folder " + folder);
    find(folder)->synced_names = find(folder)->names;
  }

  void rename(const std::string& from, const std::string& to) override {
    const auto lock = begin("rename");
    check_writable(from);
    if (!renames_) throw std::logic_error("an object store was asked to rename");
    if (kind_ == Kind::kBareMount) throw store::Unsupported("cannot rename " + from);
    if (!find(from)) throw store::NotFound("no " + from);
    if (find(to) && !find(to)->names.empty()) throw Error("directory not empty: " + to);
    if (find(to)) find(to)->replaced_by = find(from);
    slot(to) = find(from);
    erase(from);
  }

  void remove_file(const std::string& path) override {
    const auto lock = begin("remove_file");
    check_writable(path);
    if (find(path)) erase(path);
  }

  bool remove_folder(const std::string& folder) override {
    const auto lock = begin("remove_folder");
    if (!find(folder)) return true;
    if (!find(folder)->names.empty()) return false;
    erase(folder);
    return true;
  }

 private:
  struct Node;
  using NodePointer = std::shared_ptr<Node>;
  struct Node {
    bool is_folder = false;
    bool finished = false;
    int64_t modified = 0;
    std::string data;
    NodePointer replaced_by;  // By a rename, which takes this one away in the same step.
    std::map<std::string, NodePointer> names;
    std::map<std::string, NodePointer> synced_names;
  };

  struct Writing : store::WriteFile {
    Writing(MemoryStorage& storage, std::string path, NodePointer node)
        : storage(storage), path(std::move(path)), node(std::move(node)) {}
    void append(std::span<const ConstBytes> blocks) override {
      const auto lock = storage.begin("append");
      for (const ConstBytes block : blocks)
        node->data.append(reinterpret_cast<const char*>(block.data()), block.size());
    }
    void finish() override {
      const auto lock = storage.begin("finish");
      node->finished = true;
      if (storage.renames_) return;
      storage.make_with_parents(path.substr(0, path.rfind('/')));
      storage.slot(path) = node;
    }
    MemoryStorage& storage;
    std::string path;
    NodePointer node;
  };

  struct Reading : store::ReadFile {
    Reading(MemoryStorage& storage, NodePointer node) : storage(storage), node(std::move(node)) {
      ++storage.open_files;
    }
    ~Reading() override { --storage.open_files; }
    uint64_t size() const override { return node->data.size(); }
    ConstBytes read(uint64_t offset, size_t size, Buffer& scratch) const override {
      const auto lock = storage.begin("read");
      if (offset + size > node->data.size()) throw std::logic_error("a read past the end");
      storage.bytes_read += size;
      if (size == 0) return {};
      if (scratch.size() < size) scratch = Buffer(size);
      std::memcpy(scratch.data(), node->data.data() + offset, size);
      return scratch.bytes().first(size);
    }
    MemoryStorage& storage;
    NodePointer node;
  };

  std::unique_lock<std::mutex> begin(std::string_view operation) {
    if (before) before(operation);
    return std::unique_lock(mutex_);
  }

  void check_writable(const std::string& path) const {
    if (!read_only.empty() && path.starts_with(read_only)) throw store::Denied(path + " is read-only");
  }

  static std::string leaf(const std::string& path) { return path.substr(path.rfind('/') + 1); }

  NodePointer find(const std::string& path) {
    if (path.empty() || path == ".") return root_;
    const NodePointer folder = parent(path);
    return folder && folder->names.contains(leaf(path)) ? folder->names[leaf(path)] : nullptr;
  }

  NodePointer parent(const std::string& path) {
    const size_t slash = path.rfind('/');
    return slash == std::string::npos ? root_ : find(path.substr(0, slash));
  }

  NodePointer& slot(const std::string& path) {
    if (!parent(path)) throw store::NotFound("no folder for " + path);
    return parent(path)->names[leaf(path)];
  }

  void make_with_parents(const std::string& folder) {
    if (find(folder)) return;
    if (!parent(folder)) make_with_parents(folder.substr(0, folder.rfind('/')));
    (slot(folder) = std::make_shared<Node>())->is_folder = true;
    parent(folder)->synced_names = parent(folder)->names;
  }

  void erase(const std::string& path) { parent(path)->names.erase(leaf(path)); }

  static NodePointer survivor(const Node& node, const std::function<bool(const NodePointer&)>& is_current) {
    auto copy = std::make_shared<Node>();
    copy->is_folder = node.is_folder;
    copy->finished = true;
    copy->modified = node.modified;
    copy->data = node.finished ? node.data : node.data.substr(0, node.data.size() / 2);
    for (const auto& [name, child] : node.synced_names) {
      if (!is_current(child)) copy->names[name] = survivor(*child, is_current);
    }
    for (const auto& [name, child] : node.names) {
      if (is_current(child)) copy->names[name] = survivor(*child, is_current);
    }
    copy->synced_names = copy->names;
    return copy;
  }

  const Kind kind_;
  const bool renames_;
  std::mutex mutex_;
  int64_t clock_ = 0;
  NodePointer root_ = std::make_shared<Node>();
};

}  // namespace tidemill::testing

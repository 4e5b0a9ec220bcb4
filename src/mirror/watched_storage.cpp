#include "mirror/watched_storage.h"

#include "rewrite/pace.h"

namespace tidemill::mirror {

template <typename Operation>
auto WatchedStorage::watch(const Operation& operation) {
  if (stopped_) throw rewrite::Stopped("its Checkpointer was stopped");
  if constexpr (std::is_void_v<decltype(operation())>) {
    operation();
    restart_clock();
  } else {
    auto result = operation();
    restart_clock();
    return result;
  }
}

class WatchedStorage::Reading : public store::ReadFile {
 public:
  Reading(WatchedStorage& storage, std::unique_ptr<ReadFile> file)
      : storage_(storage), file_(std::move(file)) {}

  uint64_t size() const override { return file_->size(); }
  ConstBytes read(uint64_t offset, size_t size, Buffer& scratch) const override {
    return storage_.watch([&] { return file_->read(offset, size, scratch); });
  }

 private:
  WatchedStorage& storage_;
  const std::unique_ptr<ReadFile> file_;
};

class WatchedStorage::Writing : public store::WriteFile {
 public:
  Writing(WatchedStorage& storage, std::unique_ptr<WriteFile> file)
      : storage_(storage), file_(std::move(file)) {}

  void expect_at_most(uint64_t bytes) override { file_->expect_at_most(bytes); }
  void append(std::span<const ConstBytes> blocks) override {
    // One at a time, since many of them may take long on a store that is only slow.
    for (const ConstBytes& block : blocks) storage_.watch([&] { file_->append({&block, 1}); });
  }
  void finish() override {
    storage_.watch([&] { file_->finish(); });
  }

 private:
  WatchedStorage& storage_;
  const std::unique_ptr<WriteFile> file_;
};

double WatchedStorage::silence() const {
  return std::chrono::duration<double>(Clock::now() - heard_.load()).count();
}

std::unique_ptr<store::WriteFile> WatchedStorage::create(const std::string& path) {
  return std::make_unique<Writing>(*this, watch([&] { return inner_->create(path); }));
}

std::unique_ptr<store::ReadFile> WatchedStorage::open(const std::string& path) {
  return std::make_unique<Reading>(*this, watch([&] { return inner_->open(path); }));
}

std::vector<store::Listed> WatchedStorage::list(const std::string& folder) {
  return watch([&] { return inner_->list(folder); });
}

std::vector<store::Listed> WatchedStorage::list_folders(const std::string& folder) {
  return watch([&] { return inner_->list_folders(folder); });
}

bool WatchedStorage::exists(const std::string& path) {
  return watch([&] { return inner_->exists(path); });
}

void WatchedStorage::overwrite(const std::string& path, std::string_view contents) {
  watch([&] { inner_->overwrite(path, contents); });
}

void WatchedStorage::make_folder(const std::string& folder) {
  watch([&] { inner_->make_folder(folder); });
}

void WatchedStorage::sync_folder(const std::string& folder) {
  watch([&] { inner_->sync_folder(folder); });
}

void WatchedStorage::rename(const std::string& from, const std::string& to) {
  watch([&] { inner_->rename(from, to); });
}

void WatchedStorage::remove_file(const std::string& path) {
  watch([&] { inner_->remove_file(path); });
}

bool WatchedStorage::remove_folder(const std::string& folder) {
  return watch([&] { return inner_->remove_folder(folder); });
}

std::unique_ptr<store::Lock> WatchedStorage::lock(const std::string& path) {
  return watch([&] { return inner_->lock(path); });
}

}  // namespace tidemill::mirror

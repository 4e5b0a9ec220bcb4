// A Storage that passes every operation on to another, so that a thread that waits can tell a slow store from
// one that hangs, and can cut the work off. Thread-safe. Its files must not outlive it.
#pragma once

#include <atomic>
#include <chrono>

#include "store/storage.h"

namespace tidemill::mirror {

class WatchedStorage : public store::Storage {
 public:
  explicit WatchedStorage(std::shared_ptr<Storage> inner) : inner_(std::move(inner)) {}

  // Seconds since an operation succeeded, or since `restart_clock`.
  double silence() const;
  void restart_clock() { heard_ = Clock::now(); }
  // Every later operation throws rewrite::Stopped.
  void stop() { stopped_ = true; }

  bool renames() const override { return inner_->renames(); }
  size_t most_open_files() const override { return inner_->most_open_files(); }
  std::unique_ptr<store::WriteFile> create(const std::string& path) override;
  std::unique_ptr<store::ReadFile> open(const std::string& path) override;
  std::vector<store::Listed> list(const std::string& folder) override;
  std::vector<store::Listed> list_folders(const std::string& folder) override;
  bool exists(const std::string& path) override;
  void overwrite(const std::string& path, std::string_view contents) override;
  void make_folder(const std::string& folder) override;
  void sync_folder(const std::string& folder) override;
  void rename(const std::string& from, const std::string& to) override;
  void remove_file(const std::string& path) override;
  bool remove_folder(const std::string& folder) override;
  std::unique_ptr<store::Lock> lock(const std::string& path) override;

 private:
  using Clock = std::chrono::steady_clock;
  class Reading;
  class Writing;

  template <typename Operation>
  auto watch(const Operation& operation);

  const std::shared_ptr<Storage> inner_;
  std::atomic<Clock::time_point> heard_ = Clock::now();
  std::atomic<bool> stopped_ = false;
};

}  // namespace tidemill::mirror

#include <filesystem>
#include <random>

#include "base/fail.h"
#include "store/sink.h"

namespace tidemill::store {
namespace {

class FileSink : public Sink {
 public:
  FileSink(std::shared_ptr<Storage> storage, std::string path)
      : storage_(std::move(storage)), path_(std::move(path)) {}

  std::unique_ptr<WriteFile> open() override {
    if (!storage_->renames()) return storage_->create(path_);
    const std::filesystem::path path(path_);
    folder_ = path.has_parent_path() ? path.parent_path() : ".";
    storage_->make_folder(folder_);
    std::random_device random;
    draft_ = formatted("{}/.tidemill-{:08x}{:08x}.partial", folder_, random(), random());
    return storage_->create(draft_);
  }

  std::string commit(RankReport /*report*/) override {
    if (draft_.empty()) return path_;
    try {
      storage_->rename(draft_, path_);
    } catch (...) {
      abandon(std::current_exception());
      throw;
    }
    storage_->sync_folder(folder_);
    return path_;
  }

  void abandon(const std::exception_ptr& /*cause*/) noexcept override {
    try {
      if (!draft_.empty()) storage_->remove_file(draft_);
    } catch (const std::exception&) {
      // The failure that led here is the one to report.
    }
  }

 private:
  std::shared_ptr<Storage> storage_;
  std::string path_;
  std::string folder_;
  std::string draft_;
};

}  // namespace

std::unique_ptr<Sink> file_sink(std::shared_ptr<Storage> storage, std::string path) {
  return std::make_unique<FileSink>(std::move(storage), std::move(path));
}

}  // namespace tidemill::store

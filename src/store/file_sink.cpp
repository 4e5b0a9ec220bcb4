#include "store/names.h"
#include "store/sink.h"

namespace tidemill::store {
namespace {

class FileSink : public Sink {
 public:
  FileSink(std::shared_ptr<Storage> storage, std::string path)
      : storage_(std::move(storage)), path_(std::move(path)), folder_(folder_of(path_)) {}

  std::unique_ptr<WriteFile> open() override {
    if (!storage_->renames()) return storage_->create(path_);
    storage_->make_folder(folder_);
    if (renames_files()) {
      draft_ = scratch_path(folder_);
      return storage_->create(draft_);
    }
    if (storage_->exists(path_)) {
      fail(
          "cannot replace {}: its file system cannot rename a file, so a failed save would destroy the old "
          "one; "
          "save under a new name, or give the bucket's URL",
          path_);
    }
    auto file = storage_->create(path_);
    draft_ = path_;
    return file;
  }

  std::string commit(RankReport /*report*/) override {
    if (draft_.empty()) return path_;
    try {
      if (draft_ != path_) storage_->rename(draft_, path_);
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
  // Tried before the file is written, which may take an hour. `abandon` cleans up if it throws.
  bool renames_files() {
    draft_ = scratch_path(folder_);
    storage_->overwrite(draft_, "");
    bool renames = true;
    try {
      std::string moved = scratch_path(folder_);
      storage_->rename(draft_, moved);
      draft_ = std::move(moved);
    } catch (const Unsupported&) {
      renames = false;
    }
    storage_->remove_file(draft_);
    return renames;
  }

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

#include "store/writer_lock.h"

#include "store/names.h"

namespace tidemill::store {

WriterLock::WriterLock(std::shared_ptr<Storage> storage, const std::string& folder)
    : storage_(std::move(storage)),
      path_(join(folder, kLockName)),
      held_(storage_->lock(path_)),
      token_(random_digits() + random_digits()) {
  try {
    write_token();
  } catch (const Denied&) {
    // On SMB a lock bars every other use of its file. Such a lock is the server's, so all nodes see it.
    if (!held_) throw;
    token_.clear();
  }
}

void WriterLock::write_token() {
  try {
    storage_->overwrite(path_, token_);
  } catch (const Unsupported&) {
    storage_->remove_file(path_);
    write_whole(*storage_, path_, token_);
  }
}

bool WriterLock::token_is_ours() {
  try {
    const auto file = storage_->open(path_);
    Buffer scratch;
    return file->size() == token_.size() &&
           std::ranges::equal(file->read(0, token_.size(), scratch), std::as_bytes(std::span(token_)));
  } catch (const NotFound&) {
    // In a long run a bucket's lifecycle rule, a purge or the user may remove it, or the whole folder.
    storage_->make_folder(folder_of(path_));
    write_token();
    return true;
  }
}

void WriterLock::check() {
  if (!lost_ && (token_.empty() || token_is_ours())) return;
  lost_ = true;
  fail(
      "cannot write to {}: another writer has taken it over; stop one of the two, or give each its own "
      "folder",
      folder_of(path_));
}

}  // namespace tidemill::store

#include "store/storage.h"

#include "store/names.h"

namespace tidemill::store {

std::vector<Listed> Storage::list_folders(const std::string& folder) {
  std::vector<Listed> entries = list(folder);
  std::erase_if(entries, [](const Listed& entry) { return !entry.is_folder; });
  return entries;
}

bool Storage::exists(const std::string& path) {
  return has(list(folder_of(path)), name_of(path));
}

void Storage::overwrite(const std::string& path, std::string_view contents) {
  write_whole(*this, path, contents);
}

}  // namespace tidemill::store

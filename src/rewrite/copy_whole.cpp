#include "rewrite/copy_whole.h"

#include "rewrite/rewrite_file.h"
#include "snapshot/read_chunks.h"

namespace tidemill::rewrite {

void copy_whole(store::Reader& checkpoint, store::Storage& storage, const std::string& folder,
                const std::function<void()>& proceed) {
  const std::optional<store::Manifest>& source = checkpoint.manifest();
  if (!source) fail("cannot copy {} as a checkpoint: it is a single file", checkpoint.path());
  store::Manifest manifest = *source;
  manifest.token.clear();
  manifest.base.reset();
  storage.make_folder(folder);
  FileRewrite rewrite;
  rewrite.source = &checkpoint;
  rewrite.threads = snapshot::reading_threads(0);
  rewrite.proceed = proceed;
  for (; rewrite.rank < manifest.files.size(); ++rewrite.rank) {
    const auto file = storage.create(store::join(folder, store::rank_file_name(rewrite.rank)));
    manifest.files[rewrite.rank] = rewrite_file(rewrite, *file);
  }
  storage.sync_folder(folder);
  write_whole(storage, store::join(folder, store::kManifestName), manifest_file(manifest));
  storage.sync_folder(folder);
}

}  // namespace tidemill::rewrite

#include "tidemill/file.h"

#include "snapshot/named_tensors.h"
#include "snapshot/snapshotter.h"
#include "snapshot/warnings.h"

namespace tidemill {
namespace {

std::unique_ptr<store::Reader> open(const std::filesystem::path& path) {
  std::error_code ignored;
  const auto opener = is_directory(path, ignored) ? store::Reader::open_folder : store::Reader::open_file;
  return opener(store::local_storage(), path);
}

}  // namespace

void save(const Tensors& tensors, const std::filesystem::path& path, CodecOptions options) {
  snapshot::Snapshotter snapshotter({.codec = options, .staging_bytes = snapshot::kBlockingStagingBytes});
  snapshotter.save(snapshot::lazy_request(tensors), store::file_sink(store::local_storage(), path))->result();
  snapshot::print_warnings(snapshotter.take_warnings());
}

Tensors list_tensors(const std::filesystem::path& path) {
  Tensors tensors;
  for (const store::TensorPieces& tensor : open(path)->list(0)) {
    tensors[tensor.name] = {nullptr, tensor.dtype, tensor.shape, kHost};
  }
  return tensors;
}

void load(const Tensors& into, const std::filesystem::path& path) {
  snapshot::print_warnings(snapshot::restore(*open(path), snapshot::restore_request(into)));
}

}  // namespace tidemill

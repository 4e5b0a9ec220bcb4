#include "archive/base.h"

#include <xxhash.h>

#include <new>

#include "base/dtype.h"
#include "base/fail.h"
#include "base/mutex.h"
#include "base/parallel.h"

namespace tidemill::archive {
namespace {

constexpr uint64_t kHashedAtOnce = uint64_t{4} << 20;

std::unique_ptr<store::ReadFile> open(const BaseTensor& tensor) {
  auto file = tensor.storage->open(tensor.path);
  if (tensor.offset > file->size() || tensor.bytes > file->size() - tensor.offset) {
    fail("cannot read the base's {}: it is too short for its tensors", tensor.path);
  }
  return file;
}

std::string hash(const BaseTensor& tensor, Buffer& scratch, const Progress& progress) {
  const std::unique_ptr<XXH3_state_t, decltype(&XXH3_freeState)> state(XXH3_createState(), XXH3_freeState);
  if (!state) throw std::bad_alloc();
  XXH3_128bits_reset(state.get());
  const auto file = open(tensor);
  for (uint64_t done = 0; done < tensor.bytes; done += kHashedAtOnce) {
    const ConstBytes bytes =
        file->read(tensor.offset + done, std::min(kHashedAtOnce, tensor.bytes - done), scratch);
    XXH3_128bits_update(state.get(), bytes.data(), bytes.size());
    progress(bytes.size());
  }
  const XXH128_hash_t digest = XXH3_128bits_digest(state.get());
  return formatted("{:016x}{:016x}", digest.high64, digest.low64);
}

}  // namespace

std::vector<size_t> positions_needing_a_base(std::span<const store::TensorEntry> entries) {
  std::vector<size_t> positions;
  for (size_t position = 0; position < entries.size(); ++position) {
    if (entries[position].needs_base()) positions.push_back(position);
  }
  return positions;
}

std::vector<std::string> hash_tensors(const std::vector<BaseTensor>& tensors, size_t threads,
                                      const Progress& progress) {
  std::vector<std::string> hashes(tensors.size());
  std::vector<Buffer> scratch(archive_threads(threads));
  Mutex reporting;
  parallel_for(tensors.size(), scratch.size(), [&](size_t item, size_t worker) {
    hashes[item] = hash(tensors[item], scratch[worker], [&](uint64_t bytes) {
      const MutexLock lock(reporting);
      if (progress) progress(bytes);
    });
  });
  return hashes;
}

codec::TileBytes BaseReader::read(const BaseTensor& base, const store::TensorEntry& entry, const Batch& batch,
                                  const PlacedTile& tile) {
  if (base.bytes != byte_size(entry.dtype, entry.box.shape)) {
    fail("the base of {} has {} bytes, which is not that tensor's size", entry.name, base.bytes);
  }
  const codec::Tile place = entry.tiling.tile(tile.index);
  const uint64_t start = place.row * tile.stride + place.col * element_size(entry.dtype);
  const uint64_t offset = base.offset + start;
  const size_t size = std::min<uint64_t>(base.bytes - start, batch.bytes - tile.start);
  if (base.path != path_ || offset < offset_ || offset + size > offset_ + held_.size()) {
    held_ = {};
    held_ = open(base)->read(offset, size, scratch_);
    path_ = base.path;
    offset_ = offset;
  }
  return {held_.data() + (offset - offset_), tile.stride};
}

}  // namespace tidemill::archive

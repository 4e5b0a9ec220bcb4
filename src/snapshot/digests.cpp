#include "snapshot/digests.h"

#include <atomic>

#include "base/parallel.h"
#include "codec/chunk.h"

namespace tidemill::snapshot {

std::vector<uint64_t> host_digests(std::span<const Source> sources, size_t threads) {
  std::vector<codec::Tiling> tilings;
  std::vector<std::pair<size_t, uint32_t>> tiles;
  for (size_t source = 0; source < sources.size(); ++source) {
    const uint64_t count = tilings.emplace_back(sources[source].tensor.tiling()).count();
    if (sources[source].tensor.on_device()) continue;
    for (uint32_t tile = 0; tile < count; ++tile) tiles.emplace_back(source, tile);
  }
  std::vector<std::atomic<uint64_t>> sums(sources.size());
  const Buffer gathered(threads * codec::kMaxTileBytes);
  parallel_for(tiles.size(), threads, [&](size_t index, size_t thread) {
    const auto [source, tile] = tiles[index];
    const LiveTensor& tensor = sources[source].tensor;
    const codec::Tile where = tilings[source].tile(tile);
    codec::TileView view;
    if (tensor.dense()) {
      view = codec::view_tile(tensor.view, tilings[source], tile);
    } else {
      view.shape = {tensor.view.dtype, where.rows, where.cols};
      view.data = gathered.data() + thread * codec::kMaxTileBytes;
      view.stride = view.shape.row_bytes();
      tensor.read_tile(tilings[source], where, view.data);
    }
    sums[source] += digest_term(codec::content_checksum(view.shape, view.data, view.stride), tile);
  });
  return {sums.begin(), sums.end()};
}

}  // namespace tidemill::snapshot

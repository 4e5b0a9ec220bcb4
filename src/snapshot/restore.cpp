#include "snapshot/restore.h"

#include <algorithm>

#include "base/dtype.h"
#include "base/fail.h"
#include "base/mutex.h"
#include "snapshot/device_writer.h"
#include "snapshot/read_chunks.h"

namespace tidemill::snapshot {
namespace {

// One stored piece on its way into one target.
struct Transfer {
  const Target* target;
  // Empty if the two are the same box, so that an element keeps its number.
  std::optional<store::BoxMapping> mapping;

  // Calls visit(element in the tile, element in the target, count) for each run that the target wants.
  template <typename Visit>
  void for_each_run(const codec::Tiling& tiling, const codec::Tile& tile, const Visit& visit) const {
    const bool whole_rows = tile.cols == tiling.cols;
    const uint64_t count = whole_rows ? uint64_t{tile.rows} * tile.cols : tile.cols;
    for (uint64_t row = 0; row < (whole_rows ? 1 : tile.rows); ++row) {
      const uint64_t start = (tile.row + row) * tiling.cols + tile.col;
      if (!mapping) {
        visit(row * count, start, count);
        continue;
      }
      mapping->for_each_run(start, count, [&](uint64_t from, uint64_t to, uint64_t n) {
        visit(row * count + from - start, to, n);
      });
    }
  }
};

struct Plan {
  std::vector<Transfer> transfers;
  std::vector<ChunkRead> chunks;  // Tagged with their transfers.

  void add(store::Reader& reader, const Target& target, size_t rank) {
    const TensorView& view = target.tensor.view;
    const store::TensorPieces stored = reader.find(target.name, rank);
    const store::Box wanted =
        target.offset ? store::Box{*target.offset, view.shape} : store::Box::whole(view.shape);
    if (stored.dtype != view.dtype ||
        !(target.offset ? wanted.within(stored.shape) : view.shape == stored.shape)) {
      fail("cannot restore {} from {}: expected {}, found {}", target.name, reader.path(),
           describe(view.dtype, view.shape), describe(stored.dtype, stored.shape));
    }
    std::vector<store::Box> found;
    for (const store::Piece& piece : stored.pieces) {
      if (auto common = store::intersection(piece.box, wanted)) {
        found.push_back(std::move(*common));
        transfers.push_back({&target, std::nullopt});
        if (piece.box != wanted) transfers.back().mapping.emplace(piece.box, wanted);
        add_chunks(reader.layers(piece.rank, reader.entry_of(stored, piece)));
      }
    }
    if (!store::covers_exactly(wanted, found)) {
      fail("cannot restore {}: {} holds only a shard of it; load the whole checkpoint's folder", target.name,
           reader.path());
    }
  }

  void add_chunks(std::span<const store::Layer> layers) {
    const store::TensorEntry& entry = *layers[0].entry;
    const Transfer& transfer = transfers.back();
    for (uint64_t index = 0; index < entry.chunks.size(); ++index) {
      bool needed = !transfer.mapping;
      if (!needed)
        transfer.for_each_run(entry.tiling, entry.tiling.tile(index), [&](auto...) { needed = true; });
      if (needed) chunks.push_back(ChunkRead::in(layers, index, transfers.size() - 1));
    }
  }
};

using Devices = std::map<DeviceIndex, std::shared_ptr<device::Device>>;

class Worker {
 public:
  // The chunks' bytes last only for this call.
  void restore(std::span<const ChunkRead> chunks, const Plan& plan, const Devices& devices) {
    for (const ChunkRead& chunk : chunks) {
      const Transfer& transfer = plan.transfers[chunk.tag];
      const LiveTensor& tensor = transfer.target->tensor;
      DeviceWriter* writer = tensor.on_device() ? &writer_for(tensor.view.device, devices) : nullptr;
      if (transfer.mapping || !tensor.dense()) {
        scatter(chunk, transfer, writer);
        continue;
      }
      const codec::TileView tile = codec::view_tile(tensor.view, chunk.entry->tiling, chunk.tile_index);
      writer != nullptr ? writer->add(chunk, tile) : reader_.decode(chunk, tile.data, tile.stride);
    }
    for (auto& [index, writer] : writers_) writer.flush();
  }

  const std::byte* decode_aside(const ChunkRead& chunk) {
    if (tile_.size() == 0) tile_ = Buffer(codec::kMaxTileBytes);
    reader_.decode(chunk, tile_.data(), chunk.entry->shape_of(chunk.tile()).row_bytes());
    return tile_.data();
  }

  DeviceWriter& writer_for(DeviceIndex index, const Devices& devices) {
    return writers_.try_emplace(index, *devices.at(index)).first->second;
  }

 private:
  // For a tile that cannot be decoded where it belongs.
  void scatter(const ChunkRead& chunk, const Transfer& transfer, DeviceWriter* writer) {
    const LiveTensor& tensor = transfer.target->tensor;
    const size_t size = element_size(tensor.view.dtype);
    const std::byte* values = writer != nullptr ? writer->decode_on_host(chunk) : decode_aside(chunk);
    transfer.for_each_run(chunk.entry->tiling, chunk.tile(), [&](uint64_t from, uint64_t to, uint64_t count) {
      if (writer == nullptr) return tensor.write(to, count, values + from * size);
      writer->stream().upload({tensor.address(to), values + from * size, count * size});
    });
  }

  TileReader reader_;
  Buffer tile_;
  std::map<DeviceIndex, DeviceWriter> writers_;
};

}  // namespace

std::vector<std::string> restore(store::Reader& reader, const RestoreRequest& request,
                                 const RestoreOptions& options) {
  Plan plan;
  Devices devices;
  for (const Target& target : request.targets) {
    plan.add(reader, target, request.rank);
    const DeviceIndex index = target.tensor.view.device;
    if (!target.tensor.on_device() || devices.contains(index)) continue;
    const auto handle = request.streams.find(index);
    devices[index] = options.open_device(index);
    devices[index]->caller_stream(handle == request.streams.end() ? 0 : handle->second)->synchronize();
  }
  std::vector<Worker> workers(reading_threads(options.threads));
  // This loads and checks the kernels on the caller's thread.
  for (const auto& [index, device] : devices) workers[0].writer_for(index, devices);
  std::vector<Backing*> backings;
  backings.reserve(request.targets.size());
  for (const Target& target : request.targets) backings.push_back(target.tensor.backing.get());
  write_and_flush(backings, [&] {
    read_chunks(std::move(plan.chunks), workers.size(),
                [&](std::span<const ChunkRead> chunks, size_t worker) {
                  workers[worker].restore(chunks, plan, devices);
                });
  });
  std::vector<std::string> warnings;
  for (const auto& [index, device] : devices)
    std::ranges::move(device->take_warnings(), std::back_inserter(warnings));
  return warnings;
}

std::vector<std::string> verify(store::Reader& reader, size_t rank,
                                const std::function<void(uint64_t)>& progress) {
  const store::RankFile& file = reader.rank_file(rank);
  std::vector<ChunkRead> all;  // Tagged with their entries' positions.
  for (size_t position = 0; position < file.index.tensors.size(); ++position) {
    const store::TensorEntry& entry = file.index.tensors[position];
    if (entry.dropped) continue;
    const std::span<const store::Layer> layers = reader.layers(rank, entry);
    for (uint64_t index = 0; index < entry.chunks.size(); ++index)
      all.push_back(ChunkRead::in(layers, index, position));
  }
  struct {
    Mutex mutex;
    std::map<size_t, std::string> by_tensor GUARDED_BY(mutex);
  } damage;
  std::vector<Worker> workers(reading_threads(0));
  read_chunks(std::move(all), workers.size(), [&](std::span<const ChunkRead> chunks, size_t worker) {
    uint64_t bytes = 0;
    for (const ChunkRead& chunk : chunks) {
      if (chunk.file == &file) bytes += chunk.bytes.size();
      try {
        workers[worker].decode_aside(chunk);
      } catch (const CorruptionError& error) {
        const MutexLock lock(damage.mutex);
        damage.by_tensor.emplace(chunk.tag, error.what());
      }
    }
    if (progress) progress(bytes);
  });
  const MutexLock lock(damage.mutex);
  std::vector<std::string> messages;
  messages.reserve(damage.by_tensor.size());
  for (auto& [entry, message] : damage.by_tensor) messages.push_back(std::move(message));
  return messages;
}

}  // namespace tidemill::snapshot

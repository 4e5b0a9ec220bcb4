#include "snapshot/device_pass.h"

#include <algorithm>

#include "codec/batch/transfer.h"
#include "snapshot/fetch_strided.h"

namespace tidemill::snapshot {
namespace {

// Of raw bytes, two such groups are on the link at a time.
constexpr size_t kRawGroupBytes = size_t{64} << 20;

}  // namespace

DevicePass::DevicePass(std::shared_ptr<device::Device> device, codec::DeviceCodec* codec,
                       device::Stream& kernels, device::Stream& link, Capture& capture,
                       const DeviceWitness* witness)
    : codec_(codec),
      kernels_(kernels),
      link_(link),
      capture_(capture),
      witness_(witness),
      downloads_(std::move(device), link, capture) {}

DevicePass::~DevicePass() {
  if (!running_.empty()) codec::drain(kernels_);
}

void DevicePass::read(std::span<const ChunkId> ids, const std::shared_ptr<device::Event>& after) {
  try {
    kernels_.wait(after);
    ids = ids.subspan(encode(ids));
    if (ids.empty()) return;
    link_.wait(after);
    copy_raw(ids);
  } catch (...) {
    codec::drain(kernels_);
    codec::drain(link_);
    throw;
  }
}

void DevicePass::finish() {
  // After a failure the live tensors may be gone, and a copy from one may still be unsent.
  capture_.throw_if_failed();
  while (!running_.empty()) collect_oldest();
  release_blocks();
}

codec::EncodeTask DevicePass::task_for(ChunkId id) const {
  const Source& source = capture_.request().sources[id.source];
  codec::EncodeTask task = source.tensor.task(capture_.tiling(id.source), id.tile);
  task.only_checksum = !source.stored();
  return task;
}

size_t DevicePass::encode(std::span<const ChunkId> ids) {
  if (codec_ == nullptr) return 0;
  std::vector<codec::EncodeTask> tasks;
  tasks.reserve(ids.size());
  for (const ChunkId id : ids) tasks.push_back(task_for(id));

  size_t done = 0;
  while (done < ids.size()) {
    if (running_.size() == codec::DeviceCodec::kSlots) collect_oldest();
    if (!codec_->trusted()) break;
    const size_t slot = batches_ % codec::DeviceCodec::kSlots;
    const size_t count = codec_->start(slot, std::span(tasks).subspan(done));
    if (count == 0) break;
    ++batches_;
    running_.push_back({slot, {ids.begin() + done, ids.begin() + done + count}, groups_awaited_});
    done += count;
  }
  return done;
}

void DevicePass::compare(ChunkId id, uint64_t checksum) const {
  // The checksums of faulty kernels prove nothing, and the samples remain.
  if (witness_ == nullptr || !codec_->trusted()) return;
  const Source& source = capture_.request().sources[id.source];
  if (witness_->checksum(source, id.tile).value_or(checksum) != checksum) Capture::throw_changed(source.name);
}

void DevicePass::collect_oldest() {
  capture_.throw_if_failed();
  const std::vector<codec::Output> outputs = codec_->finish(running_.front().slot);
  const Running batch = std::move(running_.front());
  running_.pop_front();
  downloads_.stage_groups(batch.groups_before);
  for (size_t i = 0; i < outputs.size(); ++i) {
    compare(batch.ids[i], outputs[i].checksum);
    Captured chunk{batch.ids[i], {}, nullptr, outputs[i].form, outputs[i].checksum};
    if (chunk.form == codec::Form::kChecksum) {
      capture_.stage(std::move(chunk));
    } else {
      downloads_.fetch(std::move(chunk), outputs[i].bytes, true);
    }
  }
  // The next batch reuses the slot.
  kernels_.wait(downloads_.close_group());
  groups_awaited_ = downloads_.closed_groups();
}

void DevicePass::copy_raw(std::span<const ChunkId> ids) {
  size_t open_bytes = 0;
  while (!ids.empty()) {
    const auto is_next_source = [&](ChunkId id) { return id.source != ids[0].source; };
    const std::span<const ChunkId> tiles(ids.begin(), std::ranges::find_if(ids, is_next_source));
    ids = ids.subspan(tiles.size());
    const LiveTensor& tensor = capture_.request().sources[tiles[0].source].tensor;
    if (!tensor.dense()) {
      copy_strided(tiles);
      continue;
    }
    for (const ChunkId id : tiles) {
      const codec::TileView tile = codec::view_tile(tensor.view, capture_.tiling(id.source), id.tile);
      downloads_.fetch({id}, tile, id.tile > tiles[0].tile);
      open_bytes += tile.shape.bytes();
      if (open_bytes < kRawGroupBytes) continue;
      open_bytes = 0;
      downloads_.close_group();
      downloads_.await_groups(downloads_.closed_groups() - 1);
    }
  }
  release_blocks();
}

// A tile's values may lie all over such a tensor, and no kernel is at hand to collect them. So the host takes
// a whole tensor at a time.
void DevicePass::copy_strided(std::span<const ChunkId> ids) {
  const LiveTensor tensor = fetch_strided(capture_.request().sources[ids[0].source].tensor, link_);
  const codec::Tiling& tiling = capture_.tiling(ids[0].source);
  for (const ChunkId id : ids)
    tensor.read_tile(tiling, tiling.tile(id.tile), downloads_.place({id}, capture_.shape(id).bytes()));
}

}  // namespace tidemill::snapshot

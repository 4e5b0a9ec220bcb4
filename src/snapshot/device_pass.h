// One save's way off one device. While a batch of tiles downloads on one stream, the next is encoded on
// another, and the host waits once for each. Only the device lane's thread uses a DevicePass.
#pragma once

#include <deque>
#include <memory>
#include <span>
#include <vector>

#include "codec/device_codec.h"
#include "snapshot/device_witness.h"
#include "snapshot/downloads.h"

namespace tidemill::snapshot {

class DevicePass {
 public:
  // Without a codec, raw bytes cross. If there is one, `kernels` is its stream. Each tile that it reads must
  // be as the `witness`, if there is one, noted it.
  DevicePass(std::shared_ptr<device::Device> device, codec::DeviceCodec* codec, device::Stream& kernels,
             device::Stream& link, Capture& capture, const DeviceWitness* witness);
  ~DevicePass();

  // Reads these chunks after the event. Once `kernels` has caught up, the live tensors are no longer needed,
  // although the last two batches have yet to download. If this throws, they are not needed either.
  void read(std::span<const ChunkId> ids, const std::shared_ptr<device::Event>& after);
  // Stages what is on the link, and holds none of the pool afterwards.
  void release_blocks() { downloads_.release(); }
  // Stages whatever is still on its way.
  void finish();

 private:
  struct Running {
    size_t slot;
    std::vector<ChunkId> ids;
    // The stream ran it after this many groups of downloads.
    size_t groups_before;
  };

  codec::EncodeTask task_for(ChunkId id) const;
  // Returns how many it took, which is all unless the kernels prove faulty.
  size_t encode(std::span<const ChunkId> ids);
  void compare(ChunkId id, uint64_t checksum) const;
  void collect_oldest();
  void copy_raw(std::span<const ChunkId> ids);
  void copy_strided(std::span<const ChunkId> ids);

  codec::DeviceCodec* const codec_;
  device::Stream& kernels_;
  device::Stream& link_;
  Capture& capture_;
  const DeviceWitness* const witness_;
  Downloads downloads_;
  std::deque<Running> running_;
  size_t batches_ = 0;
  size_t groups_awaited_ = 0;
};

}  // namespace tidemill::snapshot

// The pipeline's streams, and the order between them: a read of a slot follows its last write, and a write
// follows every use. Only the training thread calls it.
#pragma once

#include <functional>
#include <memory>
#include <string_view>
#include <vector>

#include "device/device.h"
#include "engine/timeline.h"

namespace tidemill::engine {

// Device memory that lives, with its device, as long as any copy of this does.
struct DeviceBytes {
  std::shared_ptr<std::byte> data;
  size_t size = 0;

  Bytes bytes() const { return {data.get(), size}; }
  DeviceBytes slice(size_t offset, size_t count) const { return {{data, data.get() + offset}, count}; }
};

DeviceBytes allocate(const std::shared_ptr<device::Device>& device, size_t bytes);

// A device buffer, and the work that its next user must wait for.
struct Slot {
  DeviceBytes memory;
  std::shared_ptr<device::Event> written;
  std::vector<std::shared_ptr<device::Event>> reads;

  void forget_events() { *this = {memory, nullptr, {}}; }
};

// In float32 and in bfloat16, an element made of these is a NaN.
inline constexpr uint8_t kNanByte = 0xFF;

struct Lane {
  std::string_view name;
  std::unique_ptr<device::Stream> stream;
};

struct Access {
  std::vector<Slot*> reads;
  std::vector<Slot*> writes;
};

struct PipelineOptions {
  // Off, every transfer is waited for at once: the baseline that shows what overlap gains.
  bool overlap = true;
  // Fills a buffer with NaNs when its contents are dead, so that a fault in the schedule shows.
  bool poison = false;
  // How many share the model. The host state is then one share, and a block is that many times as large on
  // the device.
  size_t ranks = 1;
};

class Lanes {
 public:
  Lanes(device::Device& device, Timeline& timeline, const PipelineOptions& options);

  // Every use of a slot goes through here. Returns the end of the work.
  std::shared_ptr<device::Event> submit(Lane& lane, std::string_view name, size_t block, const Access& access,
                                        const std::function<void()>& work);
  void upload(std::string_view name, size_t block, Slot& slot, ConstBytes from);
  std::shared_ptr<device::Event> download(std::string_view name, size_t block, Slot& slot, Bytes to);
  // Does nothing without the option.
  void poison(Lane& lane, Slot& slot, size_t bytes);
  // Waits for every stream, even if one has failed, and settles the timeline.
  void finish();

  Lane up;
  // Its stream is the caller's, and is set for each run.
  Lane compute;
  Lane down;
  // One rank alone has no stream for this.
  Lane collective;

 private:
  Timeline& timeline_;
  PipelineOptions options_;
};

}  // namespace tidemill::engine

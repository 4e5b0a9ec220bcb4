// Moves the tensors that live on devices into the staging pool, on its own thread and side streams, one save
// after another. It waits only for its own streams, never for a whole device.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "base/mutex.h"
#include "device/work_queue.h"
#include "snapshot/device_reader.h"

namespace tidemill::snapshot {

class DeviceLane {
 public:
  DeviceLane(CodecOptions codec, bool check, OpenDevice open_device);
  ~DeviceLane();

  // One thread at a time. Marks the point in the caller's streams at which the tensors are to be read.
  void start(const std::shared_ptr<Capture>& capture);

  // The same thread. Those of the devices that the request's tensors are on.
  std::vector<DeviceReader*> readers(const Request& request);

  std::vector<std::string> take_warnings();

 private:
  using Marks = std::map<DeviceReader*, DeviceReader::Mark>;

  static void run(Capture& capture, const Marks& marks);

  const CodecOptions codec_;
  const bool check_;
  const OpenDevice open_device_;

  Mutex mutex_;
  std::map<DeviceIndex, std::unique_ptr<DeviceReader>> readers_ GUARDED_BY(mutex_);
  device::WorkQueue queue_;
};

}  // namespace tidemill::snapshot

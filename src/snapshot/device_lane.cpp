#include "snapshot/device_lane.h"

#include "snapshot/device_reader.h"

namespace tidemill::snapshot {

DeviceLane::DeviceLane(CodecOptions codec, bool check, OpenDevice open_device)
    : codec_(codec), check_(check), open_device_(std::move(open_device)) {}

DeviceLane::~DeviceLane() = default;

void DeviceLane::start(const std::shared_ptr<Capture>& capture) {
  const Request& request = capture->request();
  std::map<DeviceReader*, DeviceReader::Mark> marks;
  for (const Source& source : request.sources) {
    if (!source.tensor.on_device()) continue;
    const DeviceIndex index = source.tensor.view.device;
    const std::lock_guard lock(mutex_);
    if (!readers_.contains(index)) {
      readers_.emplace(index, std::make_unique<DeviceReader>(index, open_device_(index), codec_, check_));
    }
    DeviceReader* reader = readers_[index].get();
    if (!marks.contains(reader)) marks.emplace(reader, reader->mark(request));
  }
  if (marks.empty()) return;
  queue_.push([capture, marks = std::move(marks)] {
    for (const auto set : {Capture::kEagerOnDevice, Capture::kLazyOnDevice}) {
      capture->read_on_device(set, [&] {
        for (const auto& [reader, mark] : marks) reader->read(*capture, set, mark);
      });
    }
  });
}

std::vector<std::string> DeviceLane::take_warnings() {
  const std::lock_guard lock(mutex_);
  std::vector<std::string> warnings;
  for (const auto& [index, reader] : readers_) {
    for (std::string& warning : reader->take_warnings()) warnings.push_back(std::move(warning));
  }
  return warnings;
}

}  // namespace tidemill::snapshot

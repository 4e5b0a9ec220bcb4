#include "snapshot/device_lane.h"

#include <set>

namespace tidemill::snapshot {

DeviceLane::DeviceLane(CodecOptions codec, bool check, OpenDevice open_device)
    : codec_(codec), check_(check), open_device_(std::move(open_device)) {}

DeviceLane::~DeviceLane() = default;

std::vector<DeviceReader*> DeviceLane::readers(const Request& request) {
  std::set<DeviceIndex> indices;
  for (const Source& source : request.sources) {
    if (source.tensor.on_device()) indices.insert(source.tensor.view.device);
  }
  std::vector<DeviceReader*> found;
  const MutexLock lock(mutex_);
  for (const DeviceIndex index : indices) {
    if (!readers_.contains(index)) {
      readers_.emplace(index, std::make_unique<DeviceReader>(index, open_device_(index), codec_, check_));
    }
    found.push_back(readers_[index].get());
  }
  return found;
}

void DeviceLane::start(const std::shared_ptr<Capture>& capture) {
  Marks marks;
  for (DeviceReader* reader : readers(capture->request())) marks.emplace(reader, reader->mark(*capture));
  if (marks.empty()) return;
  queue_.push([capture, marks = std::move(marks)] { run(*capture, marks); });
}

void DeviceLane::run(Capture& capture, const Marks& marks) {
  try {
    std::map<DeviceReader*, std::unique_ptr<DevicePass>> passes;
    for (const auto& [reader, mark] : marks) passes[reader] = reader->begin(capture, mark);
    for (const auto set : {Capture::kEagerOnDevice, Capture::kLazyOnDevice}) {
      capture.read_on_device(set, [&] {
        for (const auto& [reader, pass] : passes) {
          reader->read(*pass, capture, set, marks.at(reader));
          // The next device may need the blocks that this one holds.
          if (passes.size() > 1) pass->release_blocks();
        }
      });
    }
    // The fence has returned by now.
    for (const auto& [reader, pass] : passes) pass->finish();
  } catch (...) {
    capture.fail(std::current_exception());
  }
}

std::vector<std::string> DeviceLane::take_warnings() {
  const MutexLock lock(mutex_);
  std::vector<std::string> warnings;
  for (const auto& [index, reader] : readers_) {
    for (std::string& warning : reader->device().take_warnings()) warnings.push_back(std::move(warning));
  }
  return warnings;
}

}  // namespace tidemill::snapshot

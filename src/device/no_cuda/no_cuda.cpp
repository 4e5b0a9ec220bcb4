// Stands in for cuda/ in a build made without nvcc.
#include "base/fail.h"
#include "device/device.h"

namespace tidemill::device {

std::shared_ptr<Device> open_cuda(DeviceIndex index) {
  fail("cannot use cuda:{}: tidemill was built without CUDA; reinstall it with nvcc on the PATH", index);
}

int cuda_device_count() {
  return 0;
}

}  // namespace tidemill::device

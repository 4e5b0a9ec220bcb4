#include "base/fail.h"
#include "codec/batch/backend.h"

namespace tidemill::codec {

Backend cuda_backend(DeviceIndex index) {
  fail("cannot compress on cuda:{}: this build of tidemill has no CUDA kernels", index);
}

}  // namespace tidemill::codec

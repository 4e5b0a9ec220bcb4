// Blocking copies between a device and ordinary host memory, which the caller may then free.
#pragma once

#include "device/device.h"

namespace tidemill::codec {

inline void send(ConstBytes host, std::byte* to, device::Stream& stream) {
  stream.upload({to, host.data(), host.size()});
  stream.synchronize();
}

inline void fetch(const std::byte* from, Bytes host, device::Stream& stream) {
  // CUDA spins while a copy to unpinned memory waits its turn, and synchronize sleeps.
  stream.synchronize();
  stream.download({host.data(), from, host.size()});
  stream.synchronize();
}

}  // namespace tidemill::codec

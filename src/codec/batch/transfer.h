// Blocking copies between a device and ordinary host memory, which the caller may then free, and waits for
// the copies that are still queued when an error unwinds.
#pragma once

#include "device/device.h"

namespace tidemill::codec {

// For clean-up. A stream that cannot be waited for has lost its context, and so runs nothing.
inline void drain(device::Stream& stream) noexcept {
  try {
    stream.synchronize();
  } catch (const std::exception&) {
    return;
  }
}

// If `body` throws, what it queued would touch memory that the caller is about to free.
template <typename Body>
auto drained(device::Stream& stream, const Body& body) {
  try {
    return body();
  } catch (...) {
    drain(stream);
    throw;
  }
}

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

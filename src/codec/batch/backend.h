// What differs between devices for a DeviceCodec: how kernels run, and whether nvCOMP is there.
#pragma once

#include <atomic>
#include <functional>
#include <memory>

#include "base/mutex.h"
#include "codec/batch/job.h"
#include "codec/batch/nvcomp.h"
#include "device/device.h"

namespace tidemill::codec {

// What is known of one GPU's kernels. Every codec for that GPU shares it.
struct Trust {
  enum Standing : uint8_t { kUnchecked, kSound, kLost };

  Mutex checking;
  std::atomic<Standing> kernels = kUnchecked;
  Standing nvcomp GUARDED_BY(checking) = kUnchecked;
  // So that a test can tell that the kernels did the work.
  std::atomic<uint64_t> encoded_tiles = 0;
  std::atomic<uint64_t> decoded_tiles = 0;
};

struct Backend {
  // Runs the kernel on each of the jobs, which are in device memory, in the stream's order. Empty for a GPU
  // that cannot run the kernels, and `obstacle` then says why.
  std::function<void(Kernel, std::span<Job>, device::Stream&)> launch;
  std::string obstacle;
  // How many tiles the device encodes at once.
  size_t resident_tiles = 4;
  // Runs its argument with the device current on this thread.
  std::function<void(const std::function<void()>&)> on_device = [](const auto& body) { body(); };
  const NvcompApi* nvcomp = nullptr;
  std::shared_ptr<Trust> trust = std::make_shared<Trust>();
};

// The host codec, working on the CPU device's memory.
Backend cpu_backend(CodecOptions options);

// The first call for a GPU loads the kernels, and belongs on the thread that drives that GPU. Throws
// device::OutOfMemory if there is no room for them.
Backend cuda_backend(DeviceIndex index);

inline Backend backend_for(const device::Device& device, CodecOptions options) {
  return device.index() == kHost ? cpu_backend(options) : cuda_backend(device.index());
}

}  // namespace tidemill::codec

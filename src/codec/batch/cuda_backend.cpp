// Loads the embedded PTX on a GPU, and launches its kernels.
#include <array>
#include <map>

#include "base/fail.h"
#include "codec/batch/backend.h"
#include "device/cuda/driver.h"

namespace tidemill::codec {

// The text of cuda/kernels.ptx.
extern const char kKernelsPtx[];

namespace {

using namespace device::cuda;

// What the PTX was generated for.
constexpr int kOldestCapability = 75;
constexpr int kOldestDriver = 12000;

// By Kernel.
constexpr std::array kEntries{"gather_kernel", "encode_kernel", "adopt_frame_kernel",
                              "pack_kernel",   "decode_kernel", "decode_kernel"};
using Functions = std::array<CUfunc_st*, kEntries.size()>;

void check_age(const Context& context) {
  const int major = context.attribute(kCapabilityMajor);
  const int minor = context.attribute(kCapabilityMinor);
  if (10 * major + minor < kOldestCapability)
    fail("they need compute capability 7.5 or later, and it has {}.{}", major, minor);
  int version = 0;
  check(driver().get_version(&version), "ask for the driver's version");
  if (version < kOldestDriver) {
    fail("they need driver 525 (CUDA 12.0) or later, and this one is for CUDA {}.{}", version / 1000,
         version % 1000 / 10);
  }
}

// Asking for a function loads it, so that no launch has to. Loading waits for the kernels that are running,
// which on a background thread can deadlock with a collective that the caller has yet to join.
Functions load_functions() {
  CUmod_st* module = nullptr;
  check(driver().load_module(&module, kKernelsPtx), "compile their PTX");
  Functions functions{};
  for (size_t i = 0; i < kEntries.size(); ++i)
    check(driver().get_function(&functions[i], module, kEntries[i]), "load them");
  return functions;
}

size_t resident_blocks(const Context& context, CUfunc_st* function) {
  int blocks = 0;
  check(driver().get_occupancy(&blocks, function, kBlockThreads, 0), "size them");
  if (blocks == 0) fail("a block does not fit a multiprocessor");
  return blocks * context.attribute(kMultiprocessorCount);
}

void launch(const Functions& functions, Kernel kernel, std::span<Job> jobs, device::Stream& stream) {
  Job* first = jobs.data();
  bool only_check = kernel == Kernel::kCheck;
  // A kernel reads as many of these as it has parameters.
  void* arguments[] = {&first, &only_check};
  check(driver().launch(functions[static_cast<size_t>(kernel)], jobs.size(), 1, 1, kBlockThreads, 1, 1, 0,
                        reinterpret_cast<CUstream_st*>(stream.handle()), arguments, nullptr),
        "launch the codec's kernel");
}

Backend load(const Context& context) {
  Backend backend;
  backend.on_device = [context](const std::function<void()>& body) {
    const Current current(context);
    body();
  };
  try {
    check_age(context);
    const Current current(context);
    const Functions functions = load_functions();
    backend.resident_tiles = resident_blocks(context, functions[static_cast<size_t>(Kernel::kEncode)]);
    backend.launch = [context, functions](Kernel kernel, std::span<Job> jobs, device::Stream& stream) {
      const Current launching(context);
      launch(functions, kernel, jobs, stream);
    };
  } catch (const device::OutOfMemory&) {
    throw;  // There may be room next time.
  } catch (const Error& error) {
    backend.obstacle = error.what();
  }
  return backend;
}

}  // namespace

Backend cuda_backend(DeviceIndex index) {
  static Mutex mutex;
  // Leaked, like the modules that it refers to.
  static auto* const loaded PT_GUARDED_BY(mutex) = new std::map<DeviceIndex, Backend>;
  const MutexLock lock(mutex);
  if (!loaded->contains(index)) loaded->emplace(index, load(Context::of(index)));
  Backend backend = loaded->at(index);
  backend.nvcomp = find_nvcomp();
  return backend;
}

}  // namespace tidemill::codec

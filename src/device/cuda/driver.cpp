#include "device/cuda/driver.h"

#include <dlfcn.h>

#include <map>

#include "base/fail.h"
#include "base/mutex.h"
#include "device/device.h"

namespace tidemill::device::cuda {
namespace {

std::string reason(const DriverApi& api, Status status) {
  const char* text = nullptr;
  return api.describe_status(status, &text) == kSuccess ? text : formatted("CUDA error {}", status);
}

template <typename Function>
void bind(void* library, const char* symbol, Function& function) {
  function = reinterpret_cast<Function>(dlsym(library, symbol));
  if (function == nullptr) fail("NVIDIA's driver has no {}; install version 525 or later", symbol);
}

DriverApi open_driver() {
  // Never closed: it holds the contexts.
  void* library = dlopen("libcuda.so.1", RTLD_NOW);
  if (library == nullptr) fail("cannot open NVIDIA's driver: {}", dlerror());
  DriverApi api;
#define TIDEMILL_BIND(name, function, suffix, ...) bind(library, #function #suffix, api.name);
  TIDEMILL_DRIVER_CALLS(TIDEMILL_BIND)
#undef TIDEMILL_BIND
  const Status status = api.init(0);
  if (status != kSuccess) fail("cannot start NVIDIA's driver: {}", reason(api, status));
  return api;
}

}  // namespace

const DriverApi& driver() {
  static const DriverApi api = open_driver();
  return api;
}

void check(Status status, std::string_view action) {
  if (status == kSuccess) return;
  const std::string message = formatted("cannot {}: {}", action, reason(driver(), status));
  if (status == kOutOfMemory) throw OutOfMemory(message);
  throw Error(message);
}

Context Context::of(DeviceIndex index) {
  static Mutex mutex;
  // Leaked, since a thread that is still saving at exit may ask.
  static auto* const known PT_GUARDED_BY(mutex) = new std::map<DeviceIndex, Context>;
  const MutexLock lock(mutex);
  if (const auto found = known->find(index); found != known->end()) return found->second;

  int count = 0;
  check(driver().count_devices(&count), "count the GPUs");
  if (index < 0 || index >= count) fail("cannot use cuda:{}: the driver sees {} GPUs", index, count);
  Context context{index, 0, nullptr};
  const std::string action = formatted("use cuda:{}", index);
  check(driver().get_device(&context.device, index), action);
  check(driver().retain_primary_context(&context.handle, context.device), action);
  return (*known)[index] = context;
}

int Context::attribute(int which) const {
  int value = 0;
  check(driver().get_attribute(&value, which, device), "ask for a property of the GPU");
  return value;
}

Current::Current(const Context& context) {
  check(driver().push_context(context.handle), "select a GPU");
  // Otherwise a background save would break a graph that another thread is capturing.
  driver().exchange_capture_mode(&capture_mode_);
}

Current::~Current() {
  driver().exchange_capture_mode(&capture_mode_);
  CUctx_st* ours = nullptr;
  driver().pop_context(&ours);
}

}  // namespace tidemill::device::cuda

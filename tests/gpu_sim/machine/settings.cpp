#include "machine/settings.h"

#include <charconv>
#include <cstdio>
#include <cstdlib>

#include "kernel/address_spaces.h"

namespace gpu_sim {
namespace {

constexpr uint64_t kMiB = 1 << 20;

constexpr GpuModel kModels[] = {
    {"h100", "Simulated H100", 9, 0, 132, 2048, 32, 228 << 10, 1024, 81559 * kMiB},
    {"a100", "Simulated A100", 8, 0, 108, 2048, 32, 164 << 10, 1024, 40960 * kMiB},
    {"l4", "Simulated L4", 8, 9, 58, 1536, 24, 100 << 10, 1024, 23034 * kMiB},
    {"t4", "Simulated T4", 7, 5, 40, 1024, 16, 64 << 10, 0, 15360 * kMiB},
    {"v100", "Simulated V100", 7, 0, 80, 2048, 32, 96 << 10, 0, 16384 * kMiB},
};

std::string text(const char* variable) {
  const char* value = std::getenv(variable);
  return value != nullptr ? value : "";
}

[[noreturn]] void reject(const char* variable, const std::string& expected) {
  std::fprintf(stderr, "gpu_sim: %s must be %s, not '%s'\n", variable, expected.c_str(),
               text(variable).c_str());
  std::_Exit(2);
}

uint64_t number(const char* variable, uint64_t fallback, uint64_t most = UINT64_MAX) {
  const std::string digits = text(variable);
  if (digits.empty()) return fallback;
  uint64_t value = 0;
  const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), value);
  if (error != std::errc() || *end != '\0' || value > most)
    reject(variable, "a whole number up to " + std::to_string(most));
  return value;
}

GpuModel model(const char* variable) {
  const std::string key = text(variable);
  std::string keys;
  for (const GpuModel& candidate : kModels) {
    if (key.empty() || key == candidate.key) return candidate;
    keys += std::string(" ") + candidate.key;
  }
  reject(variable, "one of" + keys);
}

}  // namespace

Settings read_settings() {
  Settings settings;
  settings.gpu = model("GPU_SIM_GPU");
  settings.gpu.multiprocessors = number("GPU_SIM_MULTIPROCESSORS", settings.gpu.multiprocessors, 1024);
  settings.gpu.memory_bytes = number("GPU_SIM_MEMORY_BYTES", settings.gpu.memory_bytes, kDeviceWindowBytes);
  settings.devices = number("GPU_SIM_DEVICES", 1, kMostDevices);
  settings.driver_version = number("GPU_SIM_DRIVER_VERSION", 13000, 99000);
  settings.driver_pin_limit = number("GPU_SIM_DRIVER_PIN_LIMIT", UINT64_MAX);
  settings.runtime_pin_limit = number("GPU_SIM_RUNTIME_PIN_LIMIT", UINT64_MAX);
  settings.eager = number("GPU_SIM_EAGER", 0, 1) != 0;
  settings.corrupt_kernel = text("GPU_SIM_CORRUPT_KERNEL");
  settings.failing_kernel = text("GPU_SIM_FAILING_KERNEL");
  return settings;
}

}  // namespace gpu_sim

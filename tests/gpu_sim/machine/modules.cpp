#include "machine/modules.h"

#include <algorithm>
#include <charconv>
#include <vector>

#include "kernel/thread.h"
#include "machine/refusal.h"

namespace gpu_sim {
namespace {

std::vector<const Module*>& translated() {
  static auto* const modules = new std::vector<const Module*>;
  return *modules;
}

std::string_view trimmed(std::string_view text) {
  text.remove_prefix(std::min(text.size(), text.find_first_not_of(" \n")));
  return text.substr(0, text.find_last_not_of(" \n") + 1);
}

// 80 for ".version 8.0", and 75 for ".target sm_75".
int number_after(std::string_view ptx, std::string_view directive) {
  const size_t found = ptx.find(directive);
  require(found != std::string_view::npos, CUDA_ERROR_INVALID_IMAGE, "the image is not PTX");
  int number = 0;
  const char* end =
      std::from_chars(ptx.data() + found + directive.size(), ptx.data() + ptx.size(), number).ptr;
  return *end == '.' ? 10 * number + (end[1] - '0') : number;
}

// CUDA 11.0 reads PTX 7.0, and so on in step, except that CUDA 12.6 brought no new version.
int newest_ptx_version(int driver_version) {
  const int major = driver_version / 1000;
  const int minor = driver_version % 1000 / 10;
  return 10 * (major - 4) + minor - (major == 12 && minor >= 6);
}

}  // namespace

bool register_module(const Module& module) {
  translated().push_back(&module);
  return true;
}

CUmodule Modules::load(int device, std::string_view ptx) {
  if (number_after(ptx, ".version ") > newest_ptx_version(settings_.driver_version))
    throw Refusal{CUDA_ERROR_UNSUPPORTED_PTX_VERSION};
  if (number_after(ptx, ".target sm_") > 10 * settings_.gpu.major + settings_.gpu.minor)
    throw Refusal{CUDA_ERROR_INVALID_PTX};
  const auto found = std::ranges::find(translated(), trimmed(ptx),
                                       [](const Module* module) { return trimmed(module->ptx); });
  require(found != translated().end(), CUDA_ERROR_INVALID_IMAGE,
          "this is not the PTX that was translated. Rebuild both sides with `make gpu-sim-build`");
  auto* handle = reinterpret_cast<CUmodule>(next_handle_++);
  modules_[{device, handle}] = *found;
  return handle;
}

CUfunction Modules::find(int device, CUmodule module, std::string_view name) {
  require(modules_.contains({device, module}), CUDA_ERROR_INVALID_HANDLE, "no such module in this context");
  const std::span<const Kernel> kernels = modules_.at({device, module})->kernels;
  const auto found = std::ranges::find(kernels, name, &Kernel::name);
  if (found == kernels.end()) throw Refusal{CUDA_ERROR_NOT_FOUND};
  auto* handle = reinterpret_cast<CUfunction>(next_handle_++);
  functions_[{device, handle}] = &*found;
  return handle;
}

const Kernel& Modules::kernel(int device, CUfunction function) const {
  require(functions_.contains({device, function}), CUDA_ERROR_INVALID_HANDLE,
          "no such function in this context");
  return *functions_.at({device, function});
}

int blocks_per_multiprocessor(const GpuModel& gpu, const Kernel& kernel, int threads, size_t dynamic_bytes) {
  require(threads > 0, CUDA_ERROR_INVALID_VALUE, "the block has no threads");
  if (uint32_t(threads) > kernel.most_threads) return 0;
  const int warps = (threads + kWarpSize - 1) / kWarpSize;
  int blocks = std::min<int>(gpu.blocks, gpu.threads / kWarpSize / warps);
  if (const size_t shared = kernel.shared_bytes + dynamic_bytes + gpu.reserved_shared_bytes)
    blocks = std::min<int>(blocks, gpu.shared_bytes / shared);
  // Registers are not allocated here, so assume that a kernel takes all that its launch bounds allow.
  if (kernel.fewest_blocks != 0)
    blocks = std::min<int>(blocks, kernel.fewest_blocks * kernel.most_threads / threads);
  return blocks;
}

}  // namespace gpu_sim

// What the translator makes of one PTX file. All of it is static and constant.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

namespace gpu_sim {

struct Thread;

struct Kernel {
  std::string_view name;
  void (*body)(Thread& thread, std::byte* const* parameters);
  std::span<const uint32_t> parameter_bytes;
  uint32_t shared_bytes;
  uint32_t most_threads;   // From .maxntid.
  uint32_t fewest_blocks;  // From .minnctapersm, or zero.
  std::span<const uint8_t> constants;
};

struct Module {
  std::string_view ptx;
  std::span<const Kernel> kernels;
};

// Lets cuModuleLoadData accept the module's text. A translated file calls this as it is loaded.
bool register_module(const Module& module);

}  // namespace gpu_sim

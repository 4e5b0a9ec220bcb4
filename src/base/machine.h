// What this process may really use, container limits included.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>

namespace tidemill {

// The cores in the affinity mask, capped by any cgroup CPU quota.
// `root` is where /proc and /sys are looked for; only tests change it.
size_t available_cores(const std::filesystem::path& root = "/");

// Bytes that can be allocated now without swapping or passing a cgroup limit (version 1 or 2).
uint64_t available_memory(const std::filesystem::path& root = "/");

}  // namespace tidemill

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

// Bytes that can still be mapped under RLIMIT_AS and RLIMIT_DATA, which bind each process alone.
uint64_t address_space_left();

// How many processes of this job run on this host, as torchrun, SLURM or an MPI launcher says. At least 1.
size_t ranks_on_host();

}  // namespace tidemill

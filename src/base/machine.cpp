#include "base/machine.h"

#include <sched.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <optional>
#include <sstream>
#include <string>
#include <thread>
#include <vector>

#include "base/buffer.h"
#include "base/fail.h"

namespace tidemill {
namespace {

namespace fs = std::filesystem;

// The number after the word `key`, or the file's first word without one. Empty for "max" and -1.
std::optional<uint64_t> read_number(const fs::path& file, std::string_view key = {}) {
  std::ifstream in(file);
  for (std::string word; !key.empty() && in >> word && word != key;) {
  }
  int64_t value = -1;
  if (!(in >> value) || value < 0) return std::nullopt;
  return value;
}

// The folders of this process's cgroup and its ancestors, since a limit on any of them binds.
std::vector<fs::path> cgroup_folders(const fs::path& root, const std::string& controller) {
  std::vector<fs::path> folders;
  std::ifstream in(root / "proc/self/cgroup");
  for (std::string line; std::getline(in, line);) {  // id:controllers:path
    const size_t first = line.find(':');
    const size_t second = line.find(':', first + 1);
    if (second == std::string::npos) continue;
    const std::string controllers = formatted(",{},", line.substr(first + 1, second - first - 1));
    fs::path folder = root / "sys/fs/cgroup";
    if (controllers != ",,") {
      if (controllers.find(formatted(",{},", controller)) == std::string::npos) continue;
      folder /= controller;
    }
    folders.push_back(folder);
    for (const auto& part : fs::path(line.substr(second + 1)).relative_path()) {
      folders.push_back(folder /= part);
    }
  }
  return folders;
}

// The largest count in a variable such as "8", or SLURM's "8(x3),4", which lists every host. 0 if it is
// unset.
size_t most_in(const char* variable) {
  const char* text = std::getenv(variable);
  std::istringstream counts(text == nullptr ? "" : text);
  long most = 0;
  for (std::string count; std::getline(counts, count, ',');)
    most = std::max(most, std::strtol(count.c_str(), nullptr, 10));
  return most;
}

}  // namespace

size_t available_cores(const fs::path& root) {
  cpu_set_t mask;
  size_t cores =
      sched_getaffinity(0, sizeof mask, &mask) == 0 ? CPU_COUNT(&mask) : std::thread::hardware_concurrency();
  for (const auto& folder : cgroup_folders(root, "cpu")) {
    int64_t quota = 0;
    int64_t period = 0;
    if (!(std::ifstream(folder / "cpu.max") >> quota >> period)) {
      quota = read_number(folder / "cpu.cfs_quota_us").value_or(0);
      period = read_number(folder / "cpu.cfs_period_us").value_or(0);
    }
    if (quota > 0 && period > 0) cores = std::min(cores, ceil_div(quota, period));
  }
  return std::max<size_t>(cores, 1);
}

uint64_t available_memory(const fs::path& root) {
  const auto kibibytes = read_number(root / "proc/meminfo", "MemAvailable:");
  uint64_t bytes = kibibytes ? *kibibytes * 1024 : sysconf(_SC_AVPHYS_PAGES) * sysconf(_SC_PAGESIZE);
  for (const auto& folder : cgroup_folders(root, "memory")) {
    const bool v2 = fs::exists(folder / "memory.max");
    const auto limit = read_number(folder / (v2 ? "memory.max" : "memory.limit_in_bytes"));
    if (!limit) continue;
    uint64_t used = read_number(folder / (v2 ? "memory.current" : "memory.usage_in_bytes")).value_or(0);
    // Cached file pages count as used, but the kernel gives them up on demand.
    for (const std::string key : {"inactive_file", "active_file"}) {
      used -= std::min(used, read_number(folder / "memory.stat", v2 ? key : "total_" + key).value_or(0));
    }
    bytes = std::min(bytes, *limit - std::min(*limit, used));
  }
  return bytes;
}

uint64_t address_space_left() {
  uint64_t left = UINT64_MAX;
  for (const auto& [resource, key] : {std::pair{RLIMIT_AS, "VmSize:"}, std::pair{RLIMIT_DATA, "VmData:"}}) {
    rlimit limit{};
    if (getrlimit(resource, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY) continue;
    const uint64_t used = read_number("/proc/self/status", key).value_or(0) * 1024;
    left = std::min(left, limit.rlim_cur - std::min<uint64_t>(limit.rlim_cur, used));
  }
  return left;
}

size_t ranks_on_host() {
  // The step's count comes first, since the job may have been granted more tasks than srun starts.
  size_t ranks = 0;
  for (const char* variable :
       {"SLURM_STEP_TASKS_PER_NODE", "SLURM_NTASKS_PER_NODE", "SLURM_TASKS_PER_NODE"}) {
    if (ranks == 0) ranks = most_in(variable);
  }
  for (const char* variable : {"LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS",
                               "MV2_COMM_WORLD_LOCAL_SIZE", "PMI_LOCAL_SIZE", "PALS_LOCAL_SIZE"}) {
    ranks = std::max(ranks, most_in(variable));
  }
  return std::max<size_t>(ranks, 1);
}

}  // namespace tidemill

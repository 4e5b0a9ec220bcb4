#include "machine/work.h"

#include <cstring>
#include <vector>

#include "kernel/scheduler.h"
#include "machine/refusal.h"

namespace gpu_sim {
namespace {

// A pageable upload up to this size returns before it has reached the device.
constexpr size_t kStagingBytes = 16 << 20;

void copy_rows(const Copy& copy) {
  for (size_t row = 0; row < copy.rows; ++row) {
    std::memmove(backing(copy.to) + row * copy.to_pitch, backing(copy.from) + row * copy.from_pitch,
                 copy.row_bytes);
  }
}

// Reads the source now, and returns the work of writing the destination.
std::function<void()> stage(Copy copy) {
  auto staged = std::make_shared<std::vector<std::byte>>(copy.rows * copy.row_bytes);
  const auto address = reinterpret_cast<uint64_t>(staged->data());
  copy_rows({address, copy.from, copy.row_bytes, copy.rows, copy.row_bytes, copy.from_pitch});
  copy.from = address;
  copy.from_pitch = copy.row_bytes;
  return [copy, staged] { copy_rows(copy); };
}

void count_copy(Api api, Residence to, Residence from, size_t bytes) {
  if ((to == Residence::kDevice) == (from == Residence::kDevice)) return;
  const char* direction = to == Residence::kDevice ? ".to_device" : ".to_host";
  const char* kind = to == Residence::kPinned || from == Residence::kPinned ? ".pinned" : ".pageable";
  machine().counters.add("bytes." + name_of(api) + direction + kind, bytes);
}

bool selects(const std::string& setting, const Kernel& kernel) {
  return setting == "all" || setting == kernel.name;
}

}  // namespace

void enqueue_copy(Api api, Stream& stream, const Copy& copy) {
  const size_t bytes = copy.rows * copy.row_bytes;
  if (bytes == 0) return;
  const Residence to = machine().memory.locate(copy.to, (copy.rows - 1) * copy.to_pitch + copy.row_bytes);
  const Residence from =
      machine().memory.locate(copy.from, (copy.rows - 1) * copy.from_pitch + copy.row_bytes);
  count_copy(api, to, from, bytes);
  if (from == Residence::kPageable && to == Residence::kDevice && bytes <= kStagingBytes) {
    machine().streams.enqueue(stream, stage(copy));
    return;
  }
  machine().streams.enqueue(stream, [copy] { copy_rows(copy); });
  if (to == Residence::kPageable || from == Residence::kPageable) stream.finish();
}

void enqueue_fill(Stream& stream, uint64_t address, uint8_t value, size_t bytes) {
  if (bytes == 0) return;
  require(machine().memory.locate(address, bytes) == Residence::kDevice, CUDA_ERROR_INVALID_VALUE,
          "this is not device memory");
  machine().streams.enqueue(stream, [=] { std::memset(backing(address), value, bytes); });
}

void enqueue_launch(Stream& stream, const Kernel& kernel, Extent grid, Extent block, void** parameters) {
  require(grid.volume() != 0 && grid.x <= INT32_MAX && grid.y <= UINT16_MAX && grid.z <= UINT16_MAX,
          CUDA_ERROR_INVALID_VALUE, "the grid is empty or too large");
  require(block.volume() != 0 && block.volume() <= std::min(kMostThreads, kernel.most_threads),
          CUDA_ERROR_INVALID_VALUE, "the block is empty or too large for this kernel");
  require(parameters != nullptr || kernel.parameter_bytes.empty(), CUDA_ERROR_INVALID_VALUE,
          "the parameters are missing");
  const Settings& settings = machine().settings;
  if (selects(settings.failing_kernel, kernel)) throw Refusal{CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES};

  Launch launch{&kernel, stream.device, grid, block, {}, selects(settings.corrupt_kernel, kernel)};
  for (const uint32_t bytes : kernel.parameter_bytes) {
    const auto* value = static_cast<const std::byte*>(*parameters++);
    launch.parameters.emplace_back(value, value + bytes);
  }
  const std::string name(kernel.name);
  Counters& counters = machine().counters;
  counters.add("launches." + name);
  counters.add("blocks." + name, grid.volume());
  counters.keep_largest("largest_grid." + name, grid.volume());
  machine().streams.enqueue(stream, [launch, name, &counters]() mutable {
    const Cost cost = run(launch);
    counters.add("warp_instructions." + name, cost.thread_instructions / kWarpSize);
    counters.add("issue_slots." + name, cost.issue_slots);
  });
}

}  // namespace gpu_sim

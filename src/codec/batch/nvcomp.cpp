#include "codec/batch/nvcomp.h"

#include <dlfcn.h>

#include <algorithm>
#include <cstring>
#include <optional>

#include "base/mutex.h"
#include "codec/batch/transfer.h"

namespace tidemill::codec {
namespace {

// The arrays that a call takes, each with a word a task, at the start of `temp`.
enum Column : uint8_t { kFrom, kFromBytes, kTo, kToBytes, kWritten, kStatus, kColumns };

std::optional<NvcompApi> load_api() {
  // Never closed: it holds CUDA state.
  void* library = dlopen("libnvcomp.so.6", RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) return std::nullopt;
  const auto bind = [&]<typename Function>(Function& function, const char* name) {
    function = reinterpret_cast<Function>(dlsym(library, name));
    return function != nullptr;
  };
  NvcompApi api{};
  const bool complete = bind(api.frame_bound, "nvcompBatchedZstdCompressGetMaxOutputChunkSize") &&
                        bind(api.compress_temp, "nvcompBatchedZstdCompressGetTempSize") &&
                        bind(api.decompress_temp, "nvcompBatchedZstdDecompressGetTempSize") &&
                        bind(api.compress, "nvcompBatchedZstdCompressAsync") &&
                        bind(api.decompress, "nvcompBatchedZstdDecompressAsync");
  return complete ? std::optional(api) : std::nullopt;
}

// Whether the tasks fitted `temp` in one call.
bool run_together(const NvcompApi& api, Direction direction, std::span<const ZstdTask> tasks, Bytes temp,
                  device::Stream& stream, size_t* written) {
  const bool compressing = direction == Direction::kCompress;
  const size_t count = tasks.size();
  std::vector<size_t> table(kColumns * count);
  size_t largest = 0;
  size_t total = 0;
  for (size_t i = 0; i < count; ++i) {
    table[kFrom * count + i] = reinterpret_cast<uintptr_t>(tasks[i].from.data());
    table[kFromBytes * count + i] = tasks[i].from.size();
    table[kTo * count + i] = reinterpret_cast<uintptr_t>(tasks[i].to.data());
    table[kToBytes * count + i] = tasks[i].to.size();
    const size_t original = compressing ? tasks[i].from.size() : tasks[i].to.size();
    largest = std::max(largest, original);
    total += original;
  }
  const Bytes table_bytes = std::as_writable_bytes(std::span(table));
  const size_t table_room = round_up(table_bytes.size(), 256);
  void* handle = reinterpret_cast<void*>(stream.handle());
  size_t needed = 0;
  const int refused =
      (compressing ? api.compress_temp : api.decompress_temp)(count, largest, {}, &needed, total, handle);
  if (refused != 0 || table_room + needed > temp.size()) return false;

  send(table_bytes, temp.data(), stream);
  const auto sizes = [&](Column column) { return reinterpret_cast<size_t*>(temp.data()) + column * count; };
  const auto pointers = [&](Column column) { return reinterpret_cast<void**>(sizes(column)); };
  auto* statuses = reinterpret_cast<int*>(sizes(kStatus));
  std::byte* work = temp.data() + table_room;
  const int failed =
      compressing ? api.compress(pointers(kFrom), sizes(kFromBytes), largest, count, work, needed,
                                 pointers(kTo), sizes(kWritten), {}, statuses, handle)
                  : api.decompress(pointers(kFrom), sizes(kFromBytes), sizes(kToBytes), sizes(kWritten),
                                   count, work, needed, pointers(kTo), {}, statuses, handle);
  fetch(temp.data(), table_bytes, stream);
  for (size_t i = 0; failed == 0 && i < count; ++i) {
    int status = 0;
    std::memcpy(&status, &table_bytes[kStatus * count * sizeof(size_t) + i * sizeof status], sizeof status);
    if (status == 0) written[i] = table[kWritten * count + i];
  }
  return true;
}

}  // namespace

const NvcompApi* find_nvcomp() {
  static Mutex mutex;
  static std::optional<NvcompApi> api GUARDED_BY(mutex);
  const MutexLock lock(mutex);
  if (!api) api = load_api();
  return api ? &*api : nullptr;
}

std::vector<size_t> run_nvcomp(const NvcompApi& api, Direction direction, std::span<const ZstdTask> tasks,
                               Bytes temp, device::Stream& stream) {
  std::vector<size_t> written(tasks.size());
  for (size_t done = 0, step = tasks.size(); done < tasks.size() && step > 0;) {
    const auto some = tasks.subspan(done, std::min(step, tasks.size() - done));
    if (run_together(api, direction, some, temp, stream, &written[done])) {
      done += some.size();
    } else {
      step = some.size() / 2;
    }
  }
  return written;
}

}  // namespace tidemill::codec

#include "codec/batch/checksums.h"

#include <algorithm>
#include <cstring>

#include "codec/batch/batch.h"
#include "codec/batch/transfer.h"

namespace tidemill::codec {
namespace {

constexpr size_t kAlignment = 256;
constexpr size_t kMostGatheredTiles = 32;

}  // namespace

Checksums::~Checksums() {
  try {
    if (done_) done_->synchronize();
  } catch (const std::exception&) {
    // The context is lost, and so runs nothing.
  }
}

void Checksums::make_room(size_t table_bytes, size_t gather_bytes) {
  if (memory_ && table_bytes <= table_.size() && gather_bytes <= gather_bytes_) return;
  memory_ = nullptr;
  pinning_ = nullptr;
  table_ = Buffer(std::max(table_.size(), round_up(table_bytes, kAlignment)));
  table_.keep_from_children();
  gather_bytes_ = std::max(gather_bytes_, gather_bytes);
  pinning_ = device_.pin(table_.bytes());
  memory_ = device_.allocate(table_.size() + gather_bytes_);
}

void Checksums::queue(std::span<const EncodeTask> tasks, const Backend& backend, device::Stream& stream) {
  if (done_) std::exchange(done_, nullptr)->synchronize();
  if (tasks.empty()) return;
  const size_t gathers =
      std::ranges::count_if(tasks, [](const auto& task) { return task.gather.has_value(); });
  const size_t job_bytes = tasks.size() * sizeof(Job);
  const size_t table_bytes = job_bytes + gathers * sizeof(Gather);
  make_room(table_bytes, std::min(gathers, kMostGatheredTiles) * kMaxTileBytes);

  // A launch ends where the room for gathering would be used a second time.
  std::vector<size_t> starts{0};
  for (size_t i = 0, gathered = 0; i < tasks.size(); ++i) {
    Job& job = jobs()[i] = make_job(tasks[i].tile);
    job.only_checksum = true;
    if (!tasks[i].gather) continue;
    if (gathered > 0 && gathered % kMostGatheredTiles == 0) starts.push_back(i);
    const size_t at = job_bytes + gathered * sizeof(Gather);
    std::memcpy(table_.data() + at, &*tasks[i].gather, sizeof(Gather));
    job.gather = reinterpret_cast<const Gather*>(memory_.get() + at);
    job.tile = memory_.get() + table_.size() + gathered++ % kMostGatheredTiles * kMaxTileBytes;
    job.stride = job.grid.row_bytes();
  }
  starts.push_back(tasks.size());

  drained(stream, [&] {
    stream.upload({memory_.get(), table_.data(), table_bytes});
    for (size_t i = 1; i < starts.size(); ++i) {
      const std::span some(reinterpret_cast<Job*>(memory_.get()) + starts[i - 1], starts[i] - starts[i - 1]);
      if (gathers > 0) backend.launch(Kernel::kGather, some, stream);
      backend.launch(Kernel::kEncode, some, stream);
    }
    stream.download({table_.data(), memory_.get(), job_bytes});
    done_ = stream.record();
  });
}

}  // namespace tidemill::codec

#include "engine/host_access.h"

#include <algorithm>
#include <array>
#include <future>
#include <vector>

#include "base/buffer.h"
#include "base/dtype.h"
#include "base/fail.h"
#include "base/machine.h"
#include "base/parallel.h"
#include "snapshot/live_tensor.h"

namespace tidemill::engine {
namespace {

constexpr size_t kDiskThreads = 8;
constexpr size_t kRun = 1 << 20;

class Lease final : public snapshot::Region::Reader {
 public:
  void ready(const std::exception_ptr& error) noexcept override {
    if (error) {
      readable.set_exception(error);
    } else {
      readable.set_value();
    }
  }

  void fence() noexcept override { released.wait(); }

  std::promise<void> readable;
  std::future<void> released;
};

template <typename Body>
void for_each_run(const snapshot::HostTensor& tensor, const TensorView& plain, const Body& body) {
  const TensorView& host = tensor.view;
  if (plain.device != kHost || plain.dtype != host.dtype || plain.shape != host.shape) {
    fail("expected {} in host memory, found {}", describe(host.dtype, host.shape),
         describe(plain.dtype, plain.shape));
  }
  const size_t count = byte_size(DType::kUInt8, host.shape);
  // With state on disk, some threads copy while others wait for it.
  const bool waits = tensor.backing && tensor.backing->has_snapshots();
  const size_t threads = count <= kRun ? 1 : waits ? kDiskThreads : available_cores();
  parallel_for(ceil_div(count, kRun), threads, [&](size_t item, size_t) {
    const size_t begin = item * kRun;
    body(static_cast<std::byte*>(plain.data) + begin * element_size(host.dtype), begin,
         std::min(kRun, count - begin));
  });
}

}  // namespace

void read_host_tensor(const snapshot::HostTensor& from, const TensorView& to) {
  const auto lease = std::make_shared<Lease>();
  std::promise<void> release;  // Its destructor ends the lease, on every path.
  lease->released = release.get_future();
  auto readable = lease->readable.get_future();
  from.region->attach(lease);
  readable.get();
  const snapshot::LiveTensor live{from, {}};
  for_each_run(from, to,
               [&](std::byte* plain, size_t begin, size_t count) { live.read(begin, count, plain); });
}

void write_host_tensor(const snapshot::HostTensor& to, const TensorView& from) {
  const snapshot::LiveTensor live{to, {}};
  snapshot::write_and_flush(std::array{to.backing.get()}, [&] {
    for_each_run(to, from, [&](const std::byte* plain, size_t begin, size_t count) {
      live.write(begin, count, plain);
    });
  });
}

void clear_host_tensor(const snapshot::HostTensor& tensor, size_t first) {
  const size_t count = byte_size(DType::kUInt8, tensor.view.shape);
  if (first >= count) return;
  const std::vector<std::byte> zeros(std::min(kRun, count - first) * element_size(tensor.view.dtype));
  const snapshot::LiveTensor live{tensor, {}};
  snapshot::write_and_flush(std::array{tensor.backing.get()}, [&] {
    for (size_t begin = first; begin < count; begin += kRun) {
      live.write(begin, std::min(kRun, count - begin), zeros.data());
    }
  });
}

}  // namespace tidemill::engine

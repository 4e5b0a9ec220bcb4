#include "engine/host_access.h"

#include <algorithm>
#include <future>

#include "base/buffer.h"
#include "base/dtype.h"
#include "base/fail.h"
#include "base/machine.h"
#include "base/parallel.h"
#include "snapshot/live_tensor.h"

namespace tidemill::engine {
namespace {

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
void for_each_run(const TensorView& host, const TensorView& plain, const Body& body) {
  if (plain.device != kHost || plain.dtype != host.dtype || plain.shape != host.shape) {
    fail("expected {} in host memory, found {}", describe(host.dtype, host.shape),
         describe(plain.dtype, plain.shape));
  }
  constexpr size_t kRun = 1 << 20;
  const size_t count = byte_size(DType::kUInt8, host.shape);
  parallel_for(ceil_div(count, kRun), count > kRun ? available_cores() : 1, [&](size_t item, size_t) {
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
  for_each_run(from.view, to,
               [&](std::byte* plain, size_t begin, size_t count) { live.read(begin, count, plain); });
}

void write_host_tensor(const snapshot::HostTensor& to, const TensorView& from) {
  const snapshot::LiveTensor live{to, {}};
  for_each_run(to.view, from,
               [&](const std::byte* plain, size_t begin, size_t count) { live.write(begin, count, plain); });
}

}  // namespace tidemill::engine

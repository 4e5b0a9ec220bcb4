#include "engine/host_access.h"

#include <algorithm>
#include <future>

#include "base/buffer.h"
#include "base/dtype.h"
#include "base/fail.h"
#include "base/halves.h"
#include "base/machine.h"
#include "base/parallel.h"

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
  if (plain.device != kHost || plain.dtype != DType::kFloat32 || plain.shape != host.shape) {
    fail("expected {} in host memory, found {}", describe(host.dtype, host.shape),
         describe(plain.dtype, plain.shape));
  }
  constexpr size_t kRun = 1 << 20;
  const size_t count = byte_size(DType::kUInt8, host.shape);
  parallel_for(ceil_div(count, kRun), count > kRun ? available_cores() : 1, [&](size_t item, size_t) {
    const size_t begin = item * kRun;
    body(static_cast<uint32_t*>(plain.data) + begin, begin, std::min(kRun, count - begin));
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
  for_each_run(from.view, to, [&](uint32_t* plain, size_t begin, size_t count) {
    if (from.lower == nullptr) {
      std::copy_n(static_cast<const uint32_t*>(from.view.data) + begin, count, plain);
    } else {
      join_halves(static_cast<const uint16_t*>(from.view.data) + begin, from.lower + begin, count, plain);
    }
  });
}

void write_host_tensor(const snapshot::HostTensor& to, const TensorView& from) {
  for_each_run(to.view, from, [&](const uint32_t* plain, size_t begin, size_t count) {
    if (to.lower == nullptr) {
      std::copy_n(plain, count, static_cast<uint32_t*>(to.view.data) + begin);
    } else {
      split_halves(plain, count, static_cast<uint16_t*>(to.view.data) + begin, to.lower + begin);
    }
  });
}

}  // namespace tidemill::engine

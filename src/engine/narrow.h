// A frozen tensor that is held in the 16 bits it was published in, and still reads and writes as float32.
// A value that 16 bits cannot hold is rounded for the device, and the difference is kept here, so it reads
// back exactly. Those differences take no memory until there is one. Thread-safe as a Backing is.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>

#include "base/buffer.h"
#include "snapshot/host_tensor.h"

namespace tidemill::engine {

uint32_t widen(DType dtype, uint16_t bits);
// To the nearest value. A tie goes away from zero in bfloat16, as in base/halves.h, and to even in float16.
uint16_t narrow(DType dtype, uint32_t bits);

// For each element, its float32 bits XOR its widened 16 bits.
class Residual {
 public:
  explicit Residual(size_t count) : count_(count) {}

  bool empty() const { return nonzero_ == 0; }
  void apply(size_t start, size_t count, uint32_t* bits) const;
  void set(size_t start, size_t count, const uint32_t* differences);
  void clear(size_t start, size_t count);

 private:
  uint32_t* values() const { return reinterpret_cast<uint32_t*>(values_.data()); }

  const size_t count_;
  std::once_flag allocated_;
  Buffer values_;
  std::atomic<size_t> nonzero_ = 0;
};

// Both take the tensor's 16-bit values as a Backing of bytes. The residual must outlive their use.
std::shared_ptr<snapshot::Backing> as_float32(std::shared_ptr<snapshot::Backing> bytes, DType dtype,
                                              Residual& residual);
// A write through this one makes the elements exact.
std::shared_ptr<snapshot::Backing> as_published(std::shared_ptr<snapshot::Backing> bytes, Residual& residual);

}  // namespace tidemill::engine

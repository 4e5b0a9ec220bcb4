#include "engine/narrow.h"

#include <algorithm>
#include <bit>
#include <utility>
#include <vector>

namespace tidemill::engine {
namespace {

using snapshot::Backing;

constexpr uint32_t kInfinity = 0x7F800000;
// The exponents of float32 and float16 differ by this, in float32's position.
constexpr uint32_t kRebias = 112U << 23;

uint32_t widen_float16(uint16_t bits) {
  const uint32_t sign = (bits & 0x8000U) << 16;
  const uint32_t rest = bits & 0x7FFFU;
  if (rest >= 0x7C00) return sign | kInfinity | rest << 13;
  if (rest >= 0x0400) return sign | ((rest << 13) + kRebias);
  return sign | std::bit_cast<uint32_t>(static_cast<float>(rest) * 0x1p-24F);
}

uint32_t narrow_float16(uint32_t magnitude) {
  if (magnitude > kInfinity) return 0x7C00 | std::max(magnitude >> 13 & 0x3FF, 1U);
  if (magnitude >= std::bit_cast<uint32_t>(65520.0F)) return 0x7C00;
  if (magnitude >= std::bit_cast<uint32_t>(0x1p-14F)) {
    return (magnitude - kRebias + 0xFFF + (magnitude >> 13 & 1)) >> 13;
  }
  // Next to 0.5, float32's step is that of float16's subnormals, so the addition does the rounding.
  return std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) - std::bit_cast<uint32_t>(0.5F);
}

uint32_t narrow_bfloat16(uint32_t magnitude) {
  return magnitude > kInfinity ? std::max(magnitude >> 16, 0x7F81U) : (magnitude + 0x8000) >> 16;
}

class Float32View final : public Backing {
 public:
  Float32View(std::shared_ptr<Backing> bytes, DType dtype, Residual& residual)
      : bytes_(std::move(bytes)), dtype_(dtype), residual_(residual) {}

  void read(uint64_t start, uint64_t count, std::byte* out) const override {
    std::vector<uint16_t> held(count);
    bytes_->read(2 * start, 2 * count, reinterpret_cast<std::byte*>(held.data()));
    auto* bits = reinterpret_cast<uint32_t*>(out);
    std::ranges::transform(held, bits, [dtype = dtype_](uint16_t value) { return widen(dtype, value); });
    residual_.apply(start, count, bits);
  }

  void write(uint64_t start, uint64_t count, const std::byte* in) override {
    const auto* bits = reinterpret_cast<const uint32_t*>(in);
    std::vector<uint16_t> held(count);
    std::vector<uint32_t> differences(count);
    const DType dtype = dtype_;
    for (size_t i = 0; i < count; ++i) {
      held[i] = narrow(dtype, bits[i]);
      differences[i] = bits[i] ^ widen(dtype, held[i]);
    }
    bytes_->write(2 * start, 2 * count, reinterpret_cast<const std::byte*>(held.data()));
    residual_.set(start, count, differences.data());
  }

  void flush() override { bytes_->flush(); }
  bool has_snapshots() const override { return bytes_->has_snapshots(); }
  std::shared_ptr<Backing> snapshot() const override {
    return as_float32(bytes_->snapshot(), dtype_, residual_);
  }

 private:
  const std::shared_ptr<Backing> bytes_;
  const DType dtype_;
  Residual& residual_;
};

class PublishedView final : public Backing {
 public:
  PublishedView(std::shared_ptr<Backing> bytes, Residual& residual)
      : bytes_(std::move(bytes)), residual_(residual) {}

  void read(uint64_t start, uint64_t count, std::byte* out) const override {
    bytes_->read(start, count, out);
  }

  void write(uint64_t start, uint64_t count, const std::byte* in) override {
    bytes_->write(start, count, in);
    // An element belongs to the run that has its second byte.
    residual_.clear(start / 2, (start + count) / 2 - start / 2);
  }

  void flush() override { bytes_->flush(); }
  bool has_snapshots() const override { return bytes_->has_snapshots(); }
  std::shared_ptr<Backing> snapshot() const override { return bytes_->snapshot(); }

 private:
  const std::shared_ptr<Backing> bytes_;
  Residual& residual_;
};

}  // namespace

uint32_t widen(DType dtype, uint16_t bits) {
  return dtype == DType::kBFloat16 ? uint32_t{bits} << 16 : widen_float16(bits);
}

uint16_t narrow(DType dtype, uint32_t bits) {
  const uint32_t magnitude = bits & 0x7FFFFFFF;
  return (bits >> 16 & 0x8000) |
         (dtype == DType::kBFloat16 ? narrow_bfloat16(magnitude) : narrow_float16(magnitude));
}

void Residual::apply(size_t start, size_t count, uint32_t* bits) const {
  if (empty()) return;
  for (size_t i = 0; i < count; ++i) bits[i] ^= values()[start + i];
}

void Residual::set(size_t start, size_t count, const uint32_t* differences) {
  clear(start, count);
  const size_t nonzero = count - std::count(differences, differences + count, 0);
  if (nonzero == 0) return;
  std::call_once(allocated_, [this] {
    values_ = Buffer(count_ * sizeof(uint32_t));
    values_.keep_from_children();
  });
  std::copy_n(differences, count, values() + start);
  nonzero_ += nonzero;
}

void Residual::clear(size_t start, size_t count) {
  if (empty()) return;
  const size_t nonzero = count - std::count(values() + start, values() + start + count, 0);
  if (nonzero == 0) return;
  std::fill_n(values() + start, count, 0);
  nonzero_ -= nonzero;
}

std::shared_ptr<Backing> as_float32(std::shared_ptr<Backing> bytes, DType dtype, Residual& residual) {
  return std::make_shared<Float32View>(std::move(bytes), dtype, residual);
}

std::shared_ptr<Backing> as_published(std::shared_ptr<Backing> bytes, Residual& residual) {
  return std::make_shared<PublishedView>(std::move(bytes), residual);
}

}  // namespace tidemill::engine

#include "engine/backings.h"

#include <algorithm>

#include "base/halves.h"

namespace tidemill::engine {
namespace {

class BytesInMemory final : public snapshot::Backing {
 public:
  explicit BytesInMemory(std::byte* data) : data_(data) {}

  void read(uint64_t start, uint64_t count, std::byte* out) const override {
    std::copy_n(data_ + start, count, out);
  }
  void write(uint64_t start, uint64_t count, const std::byte* in) override {
    std::copy_n(in, count, data_ + start);
  }

 private:
  std::byte* const data_;
};

class HalvesInMemory final : public snapshot::Backing {
 public:
  HalvesInMemory(uint16_t* upper, uint16_t* lower) : upper_(upper), lower_(lower) {}

  void read(uint64_t start, uint64_t count, std::byte* out) const override {
    join_halves(upper_ + start, lower_ + start, count, reinterpret_cast<uint32_t*>(out));
  }
  void write(uint64_t start, uint64_t count, const std::byte* in) override {
    split_halves(reinterpret_cast<const uint32_t*>(in), count, upper_ + start, lower_ + start);
  }

 private:
  uint16_t* const upper_;
  uint16_t* const lower_;
};

}  // namespace

std::shared_ptr<snapshot::Backing> bytes_at(std::byte* data) {
  return std::make_shared<BytesInMemory>(data);
}

std::shared_ptr<snapshot::Backing> halves_at(uint16_t* upper, uint16_t* lower) {
  return std::make_shared<HalvesInMemory>(upper, lower);
}

}  // namespace tidemill::engine

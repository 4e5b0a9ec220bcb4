#include "engine/backings.h"

#include <algorithm>
#include <array>
#include <utility>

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

class HalvesInBackings final : public snapshot::Backing {
 public:
  HalvesInBackings(std::shared_ptr<Backing> upper, std::shared_ptr<Backing> lower)
      : upper_(std::move(upper)), lower_(std::move(lower)) {}

  void read(uint64_t start, uint64_t count, std::byte* out) const override {
    Run upper;
    Run lower;
    for (uint64_t done = 0; done < count; done += upper.size()) {
      const size_t run = std::min(upper.size(), count - done);
      upper_->read(2 * (start + done), 2 * run, reinterpret_cast<std::byte*>(upper.data()));
      lower_->read(2 * (start + done), 2 * run, reinterpret_cast<std::byte*>(lower.data()));
      join_halves(upper.data(), lower.data(), run, reinterpret_cast<uint32_t*>(out) + done);
    }
  }

  void write(uint64_t start, uint64_t count, const std::byte* in) override {
    Run upper;
    Run lower;
    for (uint64_t done = 0; done < count; done += upper.size()) {
      const size_t run = std::min(upper.size(), count - done);
      split_halves(reinterpret_cast<const uint32_t*>(in) + done, run, upper.data(), lower.data());
      upper_->write(2 * (start + done), 2 * run, reinterpret_cast<const std::byte*>(upper.data()));
      lower_->write(2 * (start + done), 2 * run, reinterpret_cast<const std::byte*>(lower.data()));
    }
  }

  void flush() override {
    upper_->flush();
    lower_->flush();
  }
  bool has_snapshots() const override { return upper_->has_snapshots() && lower_->has_snapshots(); }
  std::shared_ptr<Backing> snapshot() const override {
    return halves_in(upper_->snapshot(), lower_->snapshot());
  }

 private:
  using Run = std::array<uint16_t, 8192>;

  const std::shared_ptr<Backing> upper_;
  const std::shared_ptr<Backing> lower_;
};

}  // namespace

std::shared_ptr<snapshot::Backing> bytes_at(std::byte* data) {
  return std::make_shared<BytesInMemory>(data);
}

std::shared_ptr<snapshot::Backing> halves_at(uint16_t* upper, uint16_t* lower) {
  return std::make_shared<HalvesInMemory>(upper, lower);
}

std::shared_ptr<snapshot::Backing> halves_in(std::shared_ptr<snapshot::Backing> upper,
                                             std::shared_ptr<snapshot::Backing> lower) {
  return std::make_shared<HalvesInBackings>(std::move(upper), std::move(lower));
}

}  // namespace tidemill::engine

// The primitives of the index encoding: LEB128 numbers, little-endian words, strings and shapes.
#pragma once

#include <bit>
#include <cstring>
#include <string>
#include <string_view>

#include "base/buffer.h"
#include "base/dtype.h"
#include "base/fail.h"

namespace tidemill::store {

static_assert(std::endian::native == std::endian::little);

class WireWriter {
 public:
  void number(uint64_t value) {
    for (; value >= 0x80; value >>= 7) bytes_.push_back(static_cast<char>(value | 0x80));
    bytes_.push_back(static_cast<char>(value));
  }
  void word(uint64_t value) { bytes_.append(reinterpret_cast<const char*>(&value), sizeof value); }
  void text(std::string_view value) {
    number(value.size());
    bytes_.append(value);
  }
  void dtype(DType value) { number(static_cast<uint64_t>(value)); }
  void shape(const Shape& value) {
    number(value.size());
    for (const int64_t extent : value) number(extent);
  }

  std::string take() { return std::move(bytes_); }

 private:
  std::string bytes_;
};

// Every method checks its bounds and throws CorruptionError. The bytes outlive the reader.
class WireReader {
 public:
  explicit WireReader(std::string_view bytes) : rest_(bytes) {}

  uint64_t number(uint64_t limit = INT64_MAX) {
    uint64_t value = 0;
    for (int shift = 0; shift < 63; shift += 7) {
      const auto byte = static_cast<uint8_t>(take(1)[0]);
      value |= uint64_t{byte & 0x7FU} << shift;
      if (byte >= 0x80) continue;
      if (value > limit) fail<CorruptionError>("the index holds {} where at most {} fits", value, limit);
      return value;
    }
    fail<CorruptionError>("the index holds a number of over 63 bits");
  }

  // A number of items that each take at least `item_bytes`, so that it is safe to allocate by.
  size_t count(size_t item_bytes) { return number(rest_.size() / item_bytes); }

  uint64_t word() {
    uint64_t value = 0;
    std::memcpy(&value, take(sizeof value).data(), sizeof value);
    return value;
  }

  std::string_view text() { return take(number()); }

  DType dtype() {
    const uint64_t code = number();
    const auto known = dtype_from_code(code);
    if (!known) fail("dtype number {} is unknown to this release; upgrade tidemill", code);
    return *known;
  }

  Shape shape() {
    Shape extents(number(kMaxDimensions));
    for (int64_t& extent : extents) extent = number(kMaxTensorBytes);
    return extents;
  }

  size_t remaining() const { return rest_.size(); }

  void expect_end() const {
    if (!rest_.empty()) fail<CorruptionError>("the index has {} bytes after its end", rest_.size());
  }

 private:
  std::string_view take(size_t size) {
    if (size > rest_.size()) fail<CorruptionError>("the index ends early");
    const std::string_view taken = rest_.substr(0, size);
    rest_.remove_prefix(size);
    return taken;
  }

  std::string_view rest_;
};

}  // namespace tidemill::store

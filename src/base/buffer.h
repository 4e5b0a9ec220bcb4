// Page-aligned host memory of an exact size. It starts as zeros, takes up room only once touched, and goes
// back to the system when freed, so large buffers never linger in the allocator.
#pragma once

#include <cstddef>
#include <span>
#include <utility>

namespace tidemill {

using Bytes = std::span<std::byte>;
using ConstBytes = std::span<const std::byte>;

constexpr size_t ceil_div(size_t value, size_t divisor) {
  return (value + divisor - 1) / divisor;
}

constexpr size_t round_up(size_t value, size_t multiple) {
  return ceil_div(value, multiple) * multiple;
}

// A buffer at least this large starts at a multiple of it, so its owner knows where its huge pages lie.
inline constexpr size_t kHugePageBytes = 2 << 20;

// Asks for these pages of a Buffer now instead of at first touch, which leaves their contents as they are.
// They start at a page boundary. Other threads may be using them.
void populate(ConstBytes pages);

// For memory from any allocator that is about to be written. It is often fresh from the kernel, and a fault
// for each small page costs as much as compressing it. Both are only advice, which an older kernel refuses.
void prefer_huge_pages(Bytes memory);
void populate_if_fresh(Bytes memory);

class Buffer {
 public:
  Buffer() = default;
  explicit Buffer(size_t size);
  Buffer(Buffer&& other) noexcept : bytes_(std::exchange(other.bytes_, {})) {}
  Buffer& operator=(Buffer&& other) noexcept {
    std::swap(bytes_, other.bytes_);
    return *this;
  }
  ~Buffer();

  std::byte* data() const { return bytes_.data(); }
  size_t size() const { return bytes_.size(); }
  Bytes bytes() const { return bytes_; }

  // Leaves this memory out of forked children. A fork would otherwise make the parent copy each page that
  // it writes next, and fork itself would be slower. A child must not touch the buffer.
  void keep_from_children();
  void populate() const { tidemill::populate(bytes_); }

 private:
  Bytes bytes_;
};

}  // namespace tidemill

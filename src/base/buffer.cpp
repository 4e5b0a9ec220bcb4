#include "base/buffer.h"

#include <sys/mman.h>

#include "base/fail.h"

namespace tidemill {

Buffer::Buffer(size_t size) {
  if (size == 0) return;
  void* data = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) fail("cannot allocate {} bytes of host memory", size);
  // Only advice: huge pages make the first touch several times cheaper where the kernel allows them.
  madvise(data, size, MADV_HUGEPAGE);
  bytes_ = {static_cast<std::byte*>(data), size};
}

Buffer::~Buffer() {
  if (!bytes_.empty()) munmap(bytes_.data(), bytes_.size());
}

void Buffer::populate() const {
  // MADV_POPULATE_WRITE, which older headers lack. Kernels before 5.14 refuse it, and it is only advice.
  constexpr int kPopulateWrite = 23;
  if (!bytes_.empty()) madvise(bytes_.data(), bytes_.size(), kPopulateWrite);
}

void Buffer::keep_from_children() {
  if (!bytes_.empty()) madvise(bytes_.data(), bytes_.size(), MADV_DONTFORK);
}

}  // namespace tidemill

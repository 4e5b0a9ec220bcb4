#include "base/buffer.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>

#include "base/fail.h"

namespace tidemill {
namespace {

Bytes whole_pages(Bytes memory) {
  const size_t page = getpagesize();
  const auto address = reinterpret_cast<uintptr_t>(memory.data());
  const size_t before = round_up(address, page) - address;
  return before < memory.size() ? memory.subspan(before, (memory.size() - before) / page * page) : Bytes();
}

}  // namespace

Buffer::Buffer(size_t size) {
  if (size == 0) return;
  const size_t page = getpagesize();
  const size_t alignment = size >= kHugePageBytes ? kHugePageBytes : page;
  const size_t spare = alignment - page;
  void* mapped = size > SIZE_MAX - alignment ? MAP_FAILED
                                             : mmap(nullptr, size + spare, PROT_READ | PROT_WRITE,
                                                    MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) fail("cannot allocate {} bytes of host memory", size);
  const auto address = reinterpret_cast<uintptr_t>(mapped);
  const size_t before = round_up(address, alignment) - address;
  std::byte* data = static_cast<std::byte*>(mapped) + before;
  if (before > 0) munmap(mapped, before);
  if (before < spare) munmap(data + round_up(size, page), spare - before);
  // Only advice: huge pages make the first touch several times cheaper where the kernel allows them.
  madvise(data, size, MADV_HUGEPAGE);
  bytes_ = {data, size};
}

Buffer::~Buffer() {
  if (!bytes_.empty()) munmap(bytes_.data(), bytes_.size());
}

void populate(ConstBytes pages) {
  // MADV_POPULATE_WRITE, which older headers lack. Kernels before 5.14 refuse it, and it is only advice.
  constexpr int kPopulateWrite = 23;
  if (!pages.empty()) madvise(const_cast<std::byte*>(pages.data()), pages.size(), kPopulateWrite);
}

void prefer_huge_pages(Bytes memory) {
  const Bytes pages = whole_pages(memory);
  if (pages.size() >= kHugePageBytes) madvise(pages.data(), pages.size(), MADV_HUGEPAGE);
}

void populate_if_fresh(Bytes memory) {
  const Bytes pages = whole_pages(memory);
  if (pages.size() < size_t{32} << 10) return;
  // Recycled memory is mapped already, and walking its pages again would waste a fifth of the time.
  unsigned char mapped = 0;
  if (mincore(pages.last(getpagesize()).data(), 1, &mapped) == 0 && mapped % 2 == 0) populate(pages);
}

void Buffer::keep_from_children() {
  if (!bytes_.empty()) madvise(bytes_.data(), bytes_.size(), MADV_DONTFORK);
}

}  // namespace tidemill

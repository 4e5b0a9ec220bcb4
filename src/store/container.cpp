#include "store/container.h"

#include <xxhash.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "base/fail.h"

namespace tidemill::store {
namespace {

constexpr std::array<char, 8> kMagic = {'T', 'I', 'D', 'E', 'M', 'I', 'L', 'L'};

// The header has its own checksum, so that a damaged version number is not taken for a newer format.
struct Header {
  std::array<char, 8> magic = kMagic;
  uint16_t version = kFormatVersion;
  FileKind kind = FileKind::kTensors;
  uint32_t checksum = 0;

  uint32_t expected() const { return static_cast<uint32_t>(XXH3_64bits(this, offsetof(Header, checksum))); }
};

struct Footer {
  uint64_t index_offset = 0;
  uint64_t index_checksum = 0;
  uint64_t checksum = 0;

  uint64_t expected() const { return XXH3_64bits(this, offsetof(Footer, checksum)); }
};

static_assert(sizeof(Header) == kHeaderBytes && sizeof(Footer) == kFooterBytes);

template <typename T>
T read_struct(const ReadFile& file, uint64_t offset, Buffer& scratch) {
  T value;
  std::memcpy(&value, file.read(offset, sizeof value, scratch).data(), sizeof value);
  return value;
}

}  // namespace

std::string make_header(FileKind kind) {
  Header header{.kind = kind};
  header.checksum = header.expected();
  return {reinterpret_cast<const char*>(&header), sizeof header};
}

Trailer make_trailer(std::string index, uint64_t index_offset) {
  if (index.size() > kMaxIndexBytes) {
    fail("cannot write an index of {} bytes: the limit is 1 GiB; hold bulk data in tensors or arrays",
         index.size());
  }
  Footer footer{.index_offset = index_offset, .index_checksum = XXH3_64bits(index.data(), index.size())};
  footer.checksum = footer.expected();
  index.append(reinterpret_cast<const char*>(&footer), sizeof footer);
  const FileIdentity identity{index_offset + index.size(), footer.index_checksum};
  return {std::move(index), identity};
}

bool may_be_container(const ReadFile& file) {
  const uint64_t size = file.size();
  Buffer scratch;
  const ConstBytes start = file.read(0, std::min<uint64_t>(size, kHeaderBytes), scratch);
  // A crash may leave an empty file, or one of zeros.
  if (std::ranges::all_of(start, [](std::byte each) { return each == std::byte{0}; })) return true;
  const size_t compared = std::min(start.size(), kMagic.size());
  size_t alike = 0;
  for (size_t i = 0; i < compared; ++i) alike += char(start[i]) == kMagic[i] ? 1 : 0;
  if (2 * alike > compared) return true;
  if (size < kHeaderBytes + kFooterBytes) return false;
  auto header = read_struct<Header>(file, 0, scratch);
  header.magic = kMagic;
  const auto footer = read_struct<Footer>(file, size - kFooterBytes, scratch);
  return header.checksum == header.expected() || footer.checksum == footer.expected();
}

FileIdentity read_identity(const ReadFile& file) {
  const uint64_t size = file.size();
  Buffer scratch;
  return {size,
          size < kFooterBytes ? 0 : read_struct<Footer>(file, size - kFooterBytes, scratch).index_checksum};
}

Container read_container(const ReadFile& file, FileKind kind) {
  const uint64_t size = file.size();
  if (size < kHeaderBytes) fail<CorruptionError>("it is cut short, at {} bytes", size);
  Buffer scratch;
  const auto header = read_struct<Header>(file, 0, scratch);
  if (header.magic != kMagic) fail<CorruptionError>("its start is damaged");
  if (header.checksum != header.expected()) fail<CorruptionError>("its header is damaged");
  if (header.version != kFormatVersion) {
    fail("it has format version {}, and this release reads version {}; upgrade tidemill", header.version,
         kFormatVersion);
  }
  if (header.kind != kind) {
    fail("it is a file of kind {}, not {}; to load a checkpoint, give its folder", int(header.kind),
         int(kind));
  }

  if (size < kHeaderBytes + kFooterBytes) fail<CorruptionError>("it is cut short, at {} bytes", size);
  const uint64_t index_end = size - kFooterBytes;
  const auto footer = read_struct<Footer>(file, index_end, scratch);
  if (footer.checksum != footer.expected()) fail<CorruptionError>("it is cut short, or its end is damaged");
  if (footer.index_offset < kHeaderBytes || footer.index_offset > index_end ||
      index_end - footer.index_offset > kMaxIndexBytes) {
    fail<CorruptionError>("its index lies outside the file or passes the limit of 1 GiB");
  }
  const ConstBytes index = file.read(footer.index_offset, index_end - footer.index_offset, scratch);
  if (XXH3_64bits(index.data(), index.size()) != footer.index_checksum) {
    fail<CorruptionError>("its index is damaged");
  }
  return {std::string(reinterpret_cast<const char*>(index.data()), index.size()),
          footer.index_offset,
          {size, footer.index_checksum}};
}

}  // namespace tidemill::store

// The frame around every file: header, chunks, index, footer. See docs/format.md.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "store/storage.h"

namespace tidemill::store {

inline constexpr uint16_t kFormatVersion = 1;
inline constexpr size_t kHeaderBytes = 16;
inline constexpr size_t kFooterBytes = 24;
inline constexpr uint64_t kMaxIndexBytes = uint64_t{1} << 30;

enum class FileKind : uint16_t { kTensors = 1, kManifest = 2 };

// Tells one finished file from any other.
struct FileIdentity {
  uint64_t size = 0;
  uint64_t index_checksum = 0;

  bool operator==(const FileIdentity&) const = default;
};

std::string make_header(FileKind kind);

// What follows the chunks: the index and the footer.
struct Trailer {
  std::string bytes;
  FileIdentity identity;
};
Trailer make_trailer(std::string index, uint64_t index_offset);

struct Container {
  std::string index;
  uint64_t index_offset = 0;
  FileIdentity identity;
};

// Checks header, footer and index against their checksums. Throws CorruptionError for damage, and Error for
// an intact file of a newer version or another kind. The messages leave the path to the caller.
Container read_container(const ReadFile& file, FileKind kind);

// Whether enough of a header or a footer is left to take this for a tidemill file, however damaged.
bool may_be_container(const ReadFile& file);

// What the footer claims, unchecked.
FileIdentity read_identity(const ReadFile& file);

}  // namespace tidemill::store

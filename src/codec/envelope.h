// The 16 bytes that start every chunk, and the errors for a chunk that fails its checks.
#pragma once

#include "codec/kernels.h"

namespace tidemill::codec {

uint64_t checksum(ConstBytes bytes);

// Writes the header in front of a payload that is already in place.
void seal(Bytes chunk, Method method, uint64_t original_checksum);

// What a decoder found, on the host or on a device.
enum class Verdict : uint32_t { kIntact, kStoredMismatch, kUnknownMethod, kMalformed, kOriginalMismatch };

// Throws for any but kIntact.
void require(Verdict verdict, ConstBytes chunk);

// The chunk's method, unchecked. Throws if the header is cut short.
Method method_of(ConstBytes chunk);

void copy_rows(Rows from, std::byte* to, size_t stride);

}  // namespace tidemill::codec

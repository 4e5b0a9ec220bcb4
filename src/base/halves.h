// A float32 held as two 16-bit halves. The upper, (bits + 0x8000) >> 16, is the value rounded to bfloat16
// (ties away from zero), and with the low 16 bits it gives the float32 back exactly, whatever its bits.
// Rounding ties to even would not: the lower half could no longer tell whether the upper was rounded up.
#pragma once

#include <cstddef>
#include <cstdint>

namespace tidemill {

inline void split_halves(const uint32_t* bits, size_t count, uint16_t* upper, uint16_t* lower) {
  for (size_t i = 0; i < count; ++i) {
    upper[i] = static_cast<uint16_t>((bits[i] + 0x8000U) >> 16);
    lower[i] = static_cast<uint16_t>(bits[i]);
  }
}

inline void join_halves(const uint16_t* upper, const uint16_t* lower, size_t count, uint32_t* bits) {
  for (size_t i = 0; i < count; ++i) {
    bits[i] = (uint32_t{upper[i]} << 16) + static_cast<uint32_t>(static_cast<int16_t>(lower[i]));
  }
}

}  // namespace tidemill

// The stored form of a difference chunk, as docs/format-differences.md specifies it. It never changes.
//
// A series is a run of words of 1, 2 or 4 bytes, each stored as its difference from a base word. The top
// bits of a difference make a symbol, which is entropy-coded with a table that the base's exponent chooses.
// The bits below them are stored raw.
#pragma once

#include <algorithm>
#include <array>

#include "codec/format.h"

namespace tidemill::codec {

// A payload starts with the number of words that changed, or with this if it is one series of every word.
inline constexpr uint32_t kEveryWord = 0xFFFFFFFF;
// A series of no more words than this has no tables: its differences are stored as they are.
inline constexpr uint32_t kMaxStoredWords = 160;

// A group is this many words, each with a rANS state of its own. The words in each 4 bytes of a group form a
// lane, and share their raw bits. The states take turns by their words' place in a lane, and then by lane.
inline constexpr uint32_t kGroupWords = 64;

constexpr uint32_t lanes_in_group(uint32_t width) {
  return kGroupWords * width / 4;
}

constexpr uint32_t word_of_turn(uint32_t turn, uint32_t width) {
  return turn % lanes_in_group(width) * (4 / width) + turn / lanes_in_group(width);
}

inline constexpr uint32_t kMaxContexts = 16;
inline constexpr uint32_t kMaxCoarseness = 4;
// Two escapes follow the symbols: for a difference of zero or more, and for a negative one.
inline constexpr uint32_t kDifferenceSymbols = 124;
inline constexpr uint32_t kContextBins = 128;

struct SeriesHeader {
  uint32_t coded_words;
  uint32_t raw_words;
  uint16_t lowest;
  uint8_t shift;
  uint8_t bits;
  uint8_t contexts;
  // Frequencies are counted in units of 2^coarseness slots, which shrinks the decoder's tables.
  uint8_t coarseness;
  // 1 if words at even positions are the low halves of 8-byte values, and so have no exponent.
  uint8_t paired;
  uint8_t reserved;

  constexpr uint32_t units() const { return kSlots >> coarseness; }
  constexpr uint32_t exponent(uint32_t base) const { return base >> shift & ((1U << bits) - 1); }
  constexpr uint32_t context(uint32_t base, size_t position) const {
    if (paired == 1 && position % 2 == 0) return 0;
    return std::clamp(static_cast<int>(exponent(base)) - lowest, 0, contexts - 1);
  }
  constexpr bool suits(uint32_t width) const {
    return bits <= 15 && lowest >> bits == 0 && shift + bits < 8 * width && contexts >= 1 &&
           contexts <= kMaxContexts && coarseness <= kMaxCoarseness && paired <= width / 4 && reserved == 0;
  }
};
static_assert(sizeof(SeriesHeader) == 16);

constexpr uint32_t difference_symbol(int32_t difference) {
  const auto magnitude = static_cast<uint32_t>(difference < 0 ? ~difference : difference);
  const auto raw_bits = static_cast<uint32_t>(std::bit_width(magnitude >> 2));
  return 4 * raw_bits + 2 * (magnitude >> raw_bits) + (difference < 0 ? 1 : 0);
}

// A symbol and its slots, in one word. Its differences are top() * 2^raw_bits() and those just above.
struct SymbolEntry {
  static constexpr int kFrequencyShift = 5;
  static constexpr int kStartShift = 17;
  static constexpr int kTopShift = 29;

  uint32_t word;

  static constexpr SymbolEntry of(uint32_t symbol, uint32_t width, uint32_t start, uint32_t frequency) {
    const bool escape = symbol >= kDifferenceSymbols;
    const uint32_t raw_bits = escape ? 8 * width - 1 : std::max(symbol / 4, 1U) - 1;
    const uint32_t magnitude = escape ? 0 : symbol / 2 - 2 * raw_bits;
    const uint32_t top = symbol % 2 == 1 ? ~magnitude : magnitude;
    return {top << kTopShift | start << kStartShift | frequency << kFrequencyShift | raw_bits};
  }
  constexpr uint32_t raw_bits() const { return word % 32; }
  constexpr uint32_t frequency() const { return (word >> kFrequencyShift) % kSlots; }
  constexpr uint32_t start() const { return (word >> kStartShift) % kSlots; }
  constexpr uint32_t top() const { return static_cast<int32_t>(word) >> kTopShift; }
};

// A table gives each symbol a code: 0 if it is absent, kRemainder for the one symbol that takes the units
// that are left, and otherwise its units as a small float.
using SymbolCodes = std::array<uint8_t, kDifferenceSymbols>;
inline constexpr uint8_t kRemainder = 255;

constexpr uint32_t units_of(uint32_t code) {
  return code < 64 ? code : (32 + code % 32) << (code / 32 - 1);
}

// Calls body(symbol, entry) for each symbol that is present and both escapes, if the table is valid.
template <typename Body>
constexpr bool for_each_symbol(const SymbolCodes& codes, SeriesHeader header, uint32_t width,
                               const Body& body) {
  uint32_t taken = 2;
  for (const uint8_t code : codes) taken += code == kRemainder ? 0 : units_of(code);
  if (taken >= header.units() || std::ranges::count(codes, kRemainder) != 1) return false;
  for (uint32_t symbol = 0, start = 0; symbol < kDifferenceSymbols + 2; ++symbol) {
    const uint32_t code = symbol < kDifferenceSymbols ? codes[symbol] : 1;
    if (code == 0) continue;
    const uint32_t slots = (code == kRemainder ? header.units() - taken : units_of(code))
                           << header.coarseness;
    body(symbol, SymbolEntry::of(symbol, width, start, slots));
    start += slots;
  }
  return true;
}

}  // namespace tidemill::codec

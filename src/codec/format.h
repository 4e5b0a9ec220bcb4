// The stored form of a chunk, as "Chunks" in docs/format.md specifies it. It never changes: a new idea gets a
// new Method. Everything here is constexpr over plain values, so that CUDA kernels call the same code.
#pragma once

#include <bit>
#include <cstdint>

namespace tidemill::codec {

static_assert(std::endian::native == std::endian::little);

enum class Method : uint8_t { kRaw = 0, kConstant = 1, kZstd = 2, kAns = 3, kDifference = 4 };

// The checksum of what follows it; then the method, under the top 56 bits of the original bytes' checksum.
inline constexpr uint32_t kChunkHeaderBytes = 16;

constexpr uint64_t method_word(Method method, uint64_t original_checksum) {
  return (original_checksum & ~uint64_t{0xFF}) | static_cast<uint8_t>(method);
}

inline constexpr uint64_t kChecksumStep = 0x9E3779B97F4A7C15;
inline constexpr uint32_t kMixFirst = 0x85EBCA76;
inline constexpr uint32_t kMixSecond = 0xC2B2AE3A;
inline constexpr uint32_t kMixThird = 0xA7D4EB2E;

// Even factors make each round a bijection, so a change to one word always changes a checksum.
constexpr uint64_t mix(uint64_t x) {
  x ^= (x & 0xFFFFFFFF) * kMixFirst;
  x = x << 32 | x >> 32;
  x ^= (x & 0xFFFFFFFF) * kMixSecond;
  x = x << 32 | x >> 32;
  return x ^ (x & 0xFFFFFFFF) * kMixThird;
}

// A checksum is mix(length) plus one such term for each word, so any number of threads can share the sum.
constexpr uint64_t checksum_term(uint64_t word, uint64_t index) {
  return mix(word ^ (index + 1) * kChecksumStep);
}

// std::min binds references and std::popcount calls a host builtin; device code can do neither.
constexpr uint32_t lesser(uint32_t a, uint32_t b) {
  return a < b ? a : b;
}

constexpr uint32_t count_ones(uint64_t x) {
  x -= x >> 1 & 0x5555555555555555;
  x = (x & 0x3333333333333333) + (x >> 2 & 0x3333333333333333);
  return static_cast<uint32_t>(((x + (x >> 4)) & 0x0F0F0F0F0F0F0F0F) * 0x0101010101010101 >> 56);
}

constexpr uint32_t pieces(uint32_t total, uint32_t size) {
  return (total + size - 1) / size;
}

// A tile as the format sees it: unsigned values of `width` bytes, a complex number being two. A value is cut
// into 16-bit limbs, the lowest first.
struct Grid {
  uint32_t rows;
  uint32_t cols;
  uint32_t width;

  constexpr uint32_t row_bytes() const { return cols * width; }
  constexpr uint32_t bytes() const { return rows * row_bytes(); }
  constexpr uint32_t limbs() const { return (width + 1) / 2; }
};

inline constexpr uint32_t kLanes = 32;
inline constexpr uint32_t kStreamBytes = 1 << 16;
inline constexpr uint32_t kMaxStreams = 16;
inline constexpr uint32_t kStateWords = 2 * kLanes;
// A state stays in [kLowestState, 2^31).
inline constexpr uint32_t kLowestState = 1 << 15;
inline constexpr uint32_t kSlotBits = 12;
inline constexpr uint32_t kSlots = 1 << kSlotBits;
inline constexpr uint32_t kMaxSymbols = 256;
inline constexpr uint32_t kTableCarries = 16;
// The most rows, or columns, that a tile with a term or a flag for each may have.
inline constexpr uint32_t kMaxTerms = 4096;

inline constexpr uint8_t kHasRowMap = 1;
inline constexpr uint8_t kHasRowTerms = 2;
inline constexpr uint8_t kHasColTerms = 4;

// A value's key, `bits` bits of one limb, is entropy-coded. Its `plain` bits are stored; the rest are zero.
struct AnsHeader {
  uint64_t plain;
  uint16_t base;
  uint8_t limb;
  uint8_t shift;
  uint8_t bits;
  uint8_t window;
  uint8_t flags;
  uint8_t reserved;

  constexpr bool has(uint8_t flag) const { return (flags & flag) != 0; }
  constexpr uint32_t key_mask() const { return (1U << bits) - 1; }
  constexpr uint64_t key_field() const { return uint64_t{key_mask()} << (16 * limb + shift); }
  constexpr uint32_t plain_in(uint32_t index) const { return plain >> (16 * index) & 0xFFFF; }
  // Symbol 0 is a key of zero, then come `window` keys from the prediction up, and then the escape.
  constexpr uint32_t escape() const { return window + 1U; }
  constexpr uint32_t symbols() const { return lesser(window + 2U, kMaxSymbols); }

  constexpr bool suits(Grid grid) const {
    if (limb >= grid.limbs() || bits == 0 || bits > 15 || shift + bits > (grid.width == 1 ? 8 : 16))
      return false;
    if ((plain & key_field()) != 0 || (grid.width < 8 && plain >> (8 * grid.width) != 0)) return false;
    return flags < 8 && reserved == 0 && (grid.rows <= kMaxTerms || !has(kHasRowMap | kHasRowTerms)) &&
           (grid.cols <= kMaxTerms || !has(kHasColTerms));
  }
};
static_assert(sizeof(AnsHeader) == 16);

inline constexpr uint32_t kRowMapOffset = kChunkHeaderBytes + sizeof(AnsHeader);

constexpr uint32_t planes_offset(Grid grid, const AnsHeader& header) {
  return kRowMapOffset + (header.has(kHasRowMap) ? 16 * pieces(grid.rows, 128) : 0);
}

// Where the parts of an ANS chunk lie, in bytes from its start. Rows that are not live are all zeros.
struct AnsLayout {
  uint32_t values;
  uint32_t groups;
  uint32_t stream_values;
  uint32_t stream_count;
  uint32_t planes;
  uint32_t directory;
  uint32_t row_terms;
  uint32_t col_terms;
  uint32_t table;
  uint32_t streams;

  static constexpr AnsLayout of(Grid grid, const AnsHeader& header, uint32_t live_rows) {
    AnsLayout at{};
    at.values = live_rows * grid.cols;
    at.groups = pieces(at.values, kLanes);
    at.stream_values = kStreamBytes / grid.width;
    at.stream_count = pieces(at.values, at.stream_values);
    at.planes = planes_offset(grid, header);
    at.directory = at.planes + 4 * at.groups * count_ones(header.plain);
    at.row_terms = at.directory + 2 * at.stream_count;
    at.col_terms = at.row_terms + (header.has(kHasRowTerms) ? 2 * live_rows : 0);
    at.table = at.col_terms + (header.has(kHasColTerms) ? grid.cols : 0);
    at.streams = 2 * pieces(at.table + header.symbols() + kTableCarries, 2);
    return at;
  }

  constexpr uint32_t plane(const AnsHeader& header, uint32_t limb) const {
    return planes + 4 * groups * count_ones(header.plain & ((uint64_t{1} << 16 * limb) - 1));
  }
};

constexpr uint32_t symbol_of(uint32_t key, uint32_t prediction, uint32_t window) {
  return key == 0 ? 0 : lesser((key - prediction) & 0xFFFF, window) + 1;
}

// Each symbol's first slot, and then kSlots.
using Starts = uint16_t[kMaxSymbols + 1];

// `table` starts as zeros.
constexpr void write_table(const Starts& starts, uint32_t symbols, uint8_t* table) {
  uint8_t* carry = table + symbols;
  for (uint32_t symbol = 0; symbol < symbols; ++symbol) {
    const uint32_t extra = starts[symbol + 1] - starts[symbol] - 1;
    table[symbol] = static_cast<uint8_t>(extra);
    for (uint32_t i = 0; i < extra >> 8; ++i) *carry++ = static_cast<uint8_t>(symbol);
  }
}

// Whether the table is valid.
constexpr bool read_table(const uint8_t* table, uint32_t symbols, Starts& starts) {
  uint32_t total = symbols;
  for (uint32_t symbol = 0; symbol < symbols; ++symbol) total += table[symbol];
  if (total > kSlots || total % 256 != 0) return false;
  const uint8_t* carry = table + symbols;
  const uint8_t* const end = carry + (kSlots - total) / 256;
  uint32_t slot = 0;
  for (uint32_t symbol = 0; symbol < symbols; ++symbol) {
    starts[symbol] = static_cast<uint16_t>(slot);
    slot += table[symbol] + 1;
    for (; carry != end && *carry == symbol; ++carry) slot += 256;
  }
  starts[symbols] = static_cast<uint16_t>(slot);
  return carry == end;
}

// The coders' look-up entries: one a symbol to encode, one a slot to decode.
constexpr uint32_t encode_entry(const Starts& starts, uint32_t symbol) {
  return uint32_t{starts[symbol]} << 16 | (starts[symbol + 1] - starts[symbol]);
}

constexpr uint32_t decode_entry(const Starts& starts, uint32_t symbol, uint32_t slot) {
  return uint32_t(starts[symbol + 1] - starts[symbol]) << 20 | (slot - starts[symbol]) << 8 | symbol;
}

}  // namespace tidemill::codec

// What an encoder decides from a sample of a tile: the key, the prediction and the symbols' frequencies.
// None of it is part of the format. It is integer-only and constexpr, so that the host and the CUDA kernels
// run the same code and write the same bytes.
#pragma once

#include "codec/format.h"

namespace tidemill::codec {

// Where a float keeps its exponent in its top limb. Both are zero for other types.
struct FloatLayout {
  uint8_t exponent_shift;
  uint8_t exponent_bits;

  constexpr bool is_float() const { return exponent_bits != 0; }
};

// Below this, the states and the table cost more than coding saves.
inline constexpr uint32_t kMinAnsBytes = 1024;
// A stream that would be longer has gained nothing, and the tile is stored raw.
inline constexpr uint32_t kMaxStreamWords = kStreamBytes / 2;
// Column terms come from at most this many rows, whose clamped deviations then sum within 16 bits.
inline constexpr uint32_t kMaxColumnSample = 256;
inline constexpr int kMaxDeviation = 127;

// With no more symbols than this, AVX-512 keeps the tables in registers and decodes three times as fast.
inline constexpr uint32_t kFewSymbols = 64;

// The models that compete, each the one before with something added.
enum Candidate : uint8_t { kCoarseKey, kFineKey, kByRow, kByRowAndColumn, kCandidates };

// Zero, a full window, and what lies outside it.
inline constexpr uint32_t kBins = 257;
using Histogram = uint32_t[kBins];

struct Position {
  uint32_t row;
  uint32_t col;
};

constexpr uint32_t scale(uint32_t fraction, uint32_t range) {
  return static_cast<uint32_t>(uint64_t{fraction} * range >> 32);
}

constexpr uint32_t rounded_mean(uint32_t sum, uint32_t count) {
  return count == 0 ? 0 : (sum + count / 2) / count;
}

constexpr int deviation(uint32_t key, uint32_t mean) {
  const int distance = key == 0 ? 0 : static_cast<int>(key - mean);
  return distance > kMaxDeviation ? +kMaxDeviation : distance < -kMaxDeviation ? -kMaxDeviation : distance;
}

constexpr int8_t column_term(int deviations, uint32_t rows) {
  return static_cast<int8_t>(static_cast<int>(rounded_mean(deviations + 128 * rows, rows)) - 128);
}

// In units of 2^-16, within a thousandth. The conversion to float is exact below 2^24.
constexpr uint32_t fixed_log2(uint32_t x) {
  const auto bits = std::bit_cast<uint32_t>(static_cast<float>(x));
  const uint32_t fraction = bits >> 7 & 0xFFFF;
  const uint32_t arch = fraction * (0x10000 - fraction) >> 16;
  return (bits >> 7) - (127 << 16) + (arch * (27715 - (10433 * fraction >> 16)) >> 16);
}

// What is known of a tile after one pass over it. It has at least one value that is not zero.
struct Survey {
  Grid grid;
  FloatLayout layout;
  uint32_t live_rows;
  // The OR of all values.
  uint64_t used;

  static constexpr uint64_t fold(uint64_t words, uint32_t width) {
    for (uint32_t bits = 32; bits >= 8 * width; bits /= 2) {
      words = (words | words >> bits) & ((uint64_t{1} << bits) - 1);
    }
    return words;
  }

  constexpr uint32_t values() const { return live_rows * grid.cols; }

  constexpr uint32_t candidates() const {
    if (!layout.is_float()) return 1;
    if (live_rows < 2 || grid.rows > kMaxTerms || grid.cols < 16) return 2;
    return live_rows < 8 || grid.cols > kMaxTerms ? 3 : 4;
  }

  constexpr uint32_t column_sample() const { return lesser(live_rows, kMaxColumnSample); }
  constexpr uint32_t column_sample_row(uint32_t i) const { return i * live_rows / column_sample(); }

  constexpr uint32_t sample_bits() const { return values() >= 1 << 17 ? 12 : 11; }
  constexpr uint32_t samples() const { return lesser(values(), 1 << sample_bits()); }

  // Rows in even steps and columns by the golden ratio, which covers both evenly.
  constexpr Position sample(uint32_t i) const {
    if (samples() == values()) return {i / grid.cols, i % grid.cols};
    return {scale(i << (32 - sample_bits()), live_rows), scale(i * 0x9E3779B9, grid.cols)};
  }

  // The candidate with the widest window. `centre` is the sample's mean fine key.
  constexpr AnsHeader open(uint32_t candidate, uint32_t centre) const {
    AnsHeader header{};
    header.window = 255;
    header.limb = grid.limbs() - 1;
    const uint32_t fine_bits = lesser(layout.exponent_shift, 2);
    if (!layout.is_float()) {
      while (used >> 16 * header.limb == 0) --header.limb;
      while (used >> (16 * header.limb + header.shift) > 0xFF) ++header.shift;
      header.bits = 8;
    } else if (candidate != kCoarseKey) {
      header.shift = layout.exponent_shift - fine_bits;
      header.bits = layout.exponent_bits + fine_bits;
    } else {
      header.shift = grid.width == 1 ? 0 : layout.exponent_shift;
      header.bits = grid.width == 1 ? 8 : layout.exponent_bits;
      centre >>= fine_bits;
    }
    header.plain = used & ~header.key_field();
    header.flags = (live_rows < grid.rows ? kHasRowMap : 0) | (candidate >= kByRow ? kHasRowTerms : 0) |
                   (candidate == kByRowAndColumn ? kHasColTerms : 0);
    // Logarithms of magnitudes trail much further below their mean than above it.
    constexpr uint32_t kBelow = 168;
    header.base = candidate >= kByRow ? 0x10000 - kBelow : header.bits <= 8 ? 1 : centre - kBelow;
    return header;
  }
};

// A candidate with its window narrowed to what the sample shows, and the chunk size that it promises.
struct Fit {
  AnsHeader header;
  uint32_t bytes;
};

// Turns `counts` from bins of the open candidate into counts of the fitted one's symbols.
constexpr Fit fit(const Survey& survey, AnsHeader header, Histogram& counts) {
  const uint32_t samples = survey.samples();
  // Every symbol takes a slot, so a far outlier is cheaper as an escape.
  uint32_t first = 1;
  uint32_t escapes = counts[kBins - 1];
  for (uint32_t spare = samples / kSlots; first < 255 && counts[first] <= spare; ++first) {
    spare -= counts[first];
    escapes += counts[first];
  }
  uint32_t last = 255;
  while (last > first && counts[last] == 0) --last;
  const bool covers_every_key = header.bits <= 8 && !header.has(kHasRowTerms);
  if (last - first == 254 && !covers_every_key) escapes += counts[last--];

  uint32_t low = first;
  uint32_t high = last;
  uint32_t cut = 0;
  while (high - low + 3 > kFewSymbols) cut += counts[high] < counts[low] ? counts[high--] : counts[low++];
  if (cut <= samples / 256) {
    first = low;
    last = high;
    escapes += cut;
  }

  header.base += first - 1;
  header.window = last - first + 1;
  for (uint32_t i = 0; i < header.window; ++i) counts[1 + i] = counts[first + i];
  counts[header.escape()] = escapes;

  uint64_t cost = uint64_t{samples} * fixed_log2(samples) + (uint64_t{escapes} * 16 << 16);
  for (uint32_t symbol = 0; symbol < header.symbols(); ++symbol) {
    if (counts[symbol] > 1) cost -= uint64_t{counts[symbol]} * fixed_log2(counts[symbol]);
  }
  // A sample flatters a model, the more so the more symbols it has.
  if (samples < survey.values()) cost += uint64_t{header.window} * 2 << 16;
  const AnsLayout at = AnsLayout::of(survey.grid, header, survey.live_rows);
  const uint64_t coded = uint64_t{static_cast<uint32_t>(cost >> 8) / samples} * at.values >> 11;
  return {header, at.streams + 2 * kStateWords * at.stream_count + static_cast<uint32_t>(coded)};
}

constexpr uint32_t smallest(const Fit* fits, uint32_t count) {
  uint32_t best = 0;
  for (uint32_t i = 1; i < count; ++i) best = fits[i].bytes < fits[best].bytes ? i : best;
  return best;
}

// A gain under one part in 128 does not repay the time to decode.
constexpr bool worth_coding(const Fit& fit, Grid grid) {
  return fit.bytes < grid.bytes() - grid.bytes() / 128;
}

// Gives each symbol one slot, seen or not, and shares out the rest by what each deserves beyond that one.
constexpr void share_slots(const Histogram& counts, uint32_t symbols, uint32_t samples, Starts& starts) {
  const auto claim = [&](uint32_t symbol) {
    return counts[symbol] * kSlots > samples ? (counts[symbol] * kSlots - samples) / 64 + 1 : 0;
  };
  uint32_t total = 0;
  for (uint32_t symbol = 0; symbol < symbols; ++symbol) total += claim(symbol);
  uint32_t sum = 0;
  starts[0] = 0;
  for (uint32_t symbol = 0; symbol < symbols; ++symbol) {
    sum += claim(symbol);
    starts[symbol + 1] = static_cast<uint16_t>(symbol + 1 + rounded_mean(sum * (kSlots - symbols), total));
  }
}

// Looks for the repeats that zstd finds and an entropy coder cannot: 8-byte words from random places are
// hashed to bits of a set, and many collisions mean few distinct words.
struct RepeatProbe {
  static constexpr uint32_t kSetWords = 1024;

  uint32_t live_rows;
  uint32_t row_words;

  constexpr uint32_t count() const {
    return lesser(live_rows * row_words / 16, 128 + live_rows * row_words / 128);
  }
  constexpr Position word(uint32_t i) const {
    const uint64_t random = checksum_term(0, i);
    return {scale(static_cast<uint32_t>(random >> 32), live_rows),
            scale(static_cast<uint32_t>(random), row_words)};
  }
  static constexpr uint32_t bit(uint64_t word) { return (word ^ word >> 29) * kChecksumStep >> 49; }
  constexpr bool found(uint32_t collisions) const { return collisions >= count() / 8 + 2; }
};

// Wide integers hold counts, indices and runs, which zstd does well on even where no word repeats.
constexpr bool always_try_zstd(Grid grid, FloatLayout layout) {
  return !layout.is_float() && grid.width > 1 && grid.bytes() >= 256;
}

}  // namespace tidemill::codec

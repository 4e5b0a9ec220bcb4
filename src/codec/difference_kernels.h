// The inner loops of differences. difference_scalar.cpp defines what each does; difference_simd.cpp does the
// same for each instruction set, with the same results. Words have `width` bytes.
#pragma once

#include "codec/difference_format.h"
#include "codec/kernels.h"

namespace tidemill::codec {

// Where a coder stands between groups. An encoder starts from the default, and a decoder must end there.
struct CoderState {
  alignas(64) std::array<uint32_t, kGroupWords> ans;
  // For each lane, the raw bits that fill no word, and their number.
  std::array<uint32_t, kGroupWords> spare{};
  std::array<uint32_t, kGroupWords> held{};

  CoderState() { ans.fill(kLowestState); }
  bool operator==(const CoderState&) const = default;
};

// How far from a word lies one that will be needed a few kilobytes later. Only a hint, for prefetching.
struct Lookahead {
  ptrdiff_t values;
  ptrdiff_t base;
};

// A series is encoded from its last group to its first. The coded stream grows downwards, with room for a
// word a value and kOverrun more. The raw one grows upwards, with room for all that the groups hold and
// kOverrun.
struct SeriesWriter {
  CoderState state;
  uint16_t* coded;
  std::byte* raw;
  Lookahead ahead;
};

// The coded stream is read upwards and the raw one downwards. Beyond each lies as much as a group can read.
struct SeriesReader {
  CoderState state;
  const std::byte* coded;
  const std::byte* coded_end;
  const std::byte* raw;
  const std::byte* raw_end;
  Lookahead ahead;
};

// A SymbolEntry as the encoder wants it: an encode_entry, with the number of raw bits between its halves.
// That takes the start's lowest bit, so the coarseness is at least 1.
struct EncodeEntry {
  static constexpr int kRawBitsShift = 12;
  static constexpr uint32_t kSlotsMask = 0x0FFE0FFF;

  uint32_t word;

  static constexpr EncodeEntry of(SymbolEntry entry) {
    return {entry.start() << 16 | entry.raw_bits() << kRawBitsShift | entry.frequency()};
  }
  constexpr uint32_t raw_bits() const { return (word >> kRawBitsShift) % 32; }
  constexpr uint32_t frequency() const { return word % kSlots; }
  constexpr uint32_t start() const { return (word & kSlotsMask) >> 16; }
};

struct DifferenceKernels {
  // Each turn's bin: kContextBins * context + symbol.
  void (*classify)(const std::byte* values, const std::byte* base, size_t groups, SeriesHeader header,
                   uint32_t* bins);
  // `table` has an EncodeEntry for each bin.
  void (*encode)(const std::byte* values, const std::byte* base, size_t groups, SeriesHeader header,
                 const uint32_t* table, SeriesWriter& writer);
  // `table` has a SymbolEntry for each unit of each context. `values` may be `base`. Returns false if a
  // group reads past a stream's end, and then reads no further.
  bool (*decode)(std::byte* values, const std::byte* base, size_t groups, SeriesHeader header,
                 const uint32_t* table, SeriesReader& reader);
  // Writes the positions of the words that differ, among `count`, and returns how many do.
  size_t (*find_changes)(const std::byte* values, const std::byte* base, size_t count, Lookahead ahead,
                         uint32_t* positions);
};

// `width` is 1, 2 or 4.
const DifferenceKernels& scalar_difference_kernels(uint32_t width);
// Obeys use_instruction_set.
const DifferenceKernels& best_difference_kernels(uint32_t width);

}  // namespace tidemill::codec

// The inner loops of differences. difference_scalar.cpp defines what each does; difference_simd.cpp does the
// same for each instruction set, with the same results. Words have `width` bytes.
#pragma once

#include "codec/difference_format.h"
#include "codec/kernels.h"

namespace tidemill::codec {

// A series is encoded from its last group to its first, and both streams grow downwards. Below each there is
// room for a word a value and kOverrun more.
struct SeriesWriter {
  LaneStates lanes;
  uint16_t* coded;
  uint32_t* raw;
};

// LaneStates::stored_bytes are readable after each stream's end, which is further than a group reads.
struct SeriesReader {
  LaneStates lanes;
  const std::byte* coded;
  const std::byte* coded_end;
  const std::byte* raw;
  const std::byte* raw_end;
};

struct DifferenceKernels {
  // Each turn's bin: kContextBins * context + symbol.
  void (*classify)(const std::byte* values, const std::byte* base, size_t groups, SeriesHeader header,
                   uint32_t* bins);
  // `table` has a SymbolEntry for each bin.
  void (*encode)(const std::byte* values, const std::byte* base, size_t groups, SeriesHeader header,
                 const uint32_t* table, SeriesWriter& writer);
  // `table` has a SymbolEntry for each unit of each context. `values` may be `base`. Returns false if a
  // group reads past a stream's end, and then reads no further.
  bool (*decode)(std::byte* values, const std::byte* base, size_t groups, SeriesHeader header,
                 const uint32_t* table, SeriesReader& reader);
  // Writes the positions of the words that differ, among `count`, and returns how many do.
  size_t (*find_changes)(const std::byte* values, const std::byte* base, size_t count, uint32_t* positions);
};

// `width` is 1, 2 or 4.
const DifferenceKernels& scalar_difference_kernels(uint32_t width);
// Obeys use_instruction_set.
const DifferenceKernels& best_difference_kernels(uint32_t width);

}  // namespace tidemill::codec

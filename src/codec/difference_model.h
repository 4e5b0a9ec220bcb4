// What an encoder decides from a sample of a series: the contexts, and the frequencies in each. None of it is
// part of the format. It is integer-only, so that every machine writes the same bytes.
#pragma once

#include "codec/difference_series.h"
#include "codec/model.h"

namespace tidemill::codec {

struct SeriesModel {
  SeriesHeader header;
  std::array<SymbolCodes, kMaxContexts> codes;
};

// The part of a table that is stored: from its first symbol that is present to its last.
std::span<const uint8_t> stored_codes(const SymbolCodes& codes);

// A header that says only where a word of this dtype keeps its exponent.
SeriesHeader exponent_of(Grid grid, FloatLayout layout);

// Groups from all over a series, side by side.
class SeriesSample {
 public:
  // Takes a few groups: enough to choose a form, or to see that there is nothing to gain.
  void glance(const Series& series);
  // Takes enough to make tables from.
  void study(const Series& series);

  struct Changes {
    size_t words;
    size_t groups;
  };
  size_t groups() const { return groups_; }
  Changes changes() const;

  // Chooses the contexts, counts the symbols in each, and returns the size that the series should have. A
  // small sample errs on the low side.
  size_t estimate(SeriesHeader exponent);
  // Follows `estimate`.
  SeriesModel model() const;

 private:
  void take(const Series& series, size_t groups);
  void choose_contexts();

  uint32_t width_ = 0;
  size_t series_groups_ = 0;
  size_t groups_ = 0;
  SeriesHeader header_{};
  Scratch<std::byte> values_;
  Scratch<std::byte> base_;
  Scratch<uint32_t> bins_;
  std::array<uint32_t, size_t{kMaxContexts} * kContextBins> counts_{};
};

}  // namespace tidemill::codec

#include "codec/difference_model.h"

#include <numeric>

namespace tidemill::codec {
namespace {

constexpr size_t kGlanceGroups = 32;
constexpr size_t kLeastStudyGroups = 128;
constexpr size_t kUsefulContexts = 12;
// A table costs some 50 bytes, and must be shared by this many groups.
constexpr size_t kGroupsPerContext = 16;

using Counts = std::span<const uint32_t, kDifferenceSymbols>;

uint32_t total_of(Counts counts) {
  return std::accumulate(counts.begin(), counts.end(), 0U);
}

// The largest code that stands for no more than `units`.
uint8_t code_within(uint32_t units) {
  const auto dropped = static_cast<uint32_t>(std::bit_width(units / 64));
  return static_cast<uint8_t>(32 * dropped + (units >> dropped));
}

SymbolCodes share_units(Counts counts, uint32_t units, bool complete) {
  SymbolCodes codes{};
  // A sample misses rare symbols, which would then be escapes. The likeliest lie next to those that it saw.
  const uint32_t reach = complete ? 0 : 2;
  for (uint32_t symbol = 0, marked = 0; symbol < kDifferenceSymbols; ++symbol) {
    if (counts[symbol] == 0) continue;
    marked = std::max(marked, std::max(symbol, reach) - reach);
    for (; marked <= symbol + reach && marked < kDifferenceSymbols; ++marked) codes[marked] = 1;
  }
  const auto spare = static_cast<uint32_t>(units - 2 - std::ranges::count(codes, 1));
  const uint32_t total = total_of(counts);
  for (uint32_t symbol = 0; symbol < kDifferenceSymbols; ++symbol) {
    if (counts[symbol] != 0) codes[symbol] = code_within(1 + counts[symbol] * spare / total);
  }
  codes[std::ranges::max_element(counts) - counts.begin()] = kRemainder;
  return codes;
}

}  // namespace

std::span<const uint8_t> stored_codes(const SymbolCodes& codes) {
  const auto present = [](uint8_t code) { return code != 0; };
  return {std::ranges::find_if(codes, present), std::find_if(codes.rbegin(), codes.rend(), present).base()};
}

SeriesHeader exponent_of(Grid grid, FloatLayout layout) {
  SeriesHeader header{};
  header.paired = grid.width == 8 ? 1 : 0;
  if (layout.is_float()) {
    header.shift = layout.exponent_shift + (grid.width >= 4 ? 16 : 0);
    header.bits = std::min<uint32_t>(layout.exponent_bits, 8 * grid.width - 1);
  }
  return header;
}

void SeriesSample::glance(const Series& series) {
  take(series, kGlanceGroups);
}

void SeriesSample::study(const Series& series) {
  take(series, std::max(kLeastStudyGroups, series.groups() / 32));
}

void SeriesSample::take(const Series& series, size_t groups) {
  width_ = series.grid.width;
  series_groups_ = series.groups();
  groups_ = std::min(groups, series_groups_);
  const size_t group_bytes = size_t{kGroupWords} * width_;
  values_.reserve(groups_ * group_bytes);
  base_.reserve(groups_ * group_bytes);
  // One from each of as many equal stretches, at places that keep out of step with the rows.
  const auto chosen = [&](size_t i) {
    const size_t first = i * series_groups_ / groups_;
    return first +
           scale(static_cast<uint32_t>(checksum_term(0, i)), (i + 1) * series_groups_ / groups_ - first);
  };
  constexpr size_t kAhead = 4;
  std::array<uint32_t, kAhead> coming{};
  for (size_t i = 0; i < groups_ + kAhead; ++i) {
    uint32_t& group = coming[i % kAhead];
    if (i >= kAhead) {
      series.gather(series.values, group, values_.data() + (i - kAhead) * group_bytes);
      series.gather(series.base, group, base_.data() + (i - kAhead) * group_bytes);
    }
    if (i >= groups_) continue;
    group = chosen(i);
    for (const TileBytes side : {series.values, series.base}) {
      const auto start = reinterpret_cast<uintptr_t>(series.at(side, size_t{group} * kGroupWords));
      for (size_t at = 0; at <= group_bytes; at += 64)
        __builtin_prefetch(reinterpret_cast<const void*>(start + at));
    }
  }
}

SeriesSample::Changes SeriesSample::changes() const {
  const DifferenceKernels& kernels = best_difference_kernels(width_);
  std::array<uint32_t, kGroupWords> positions{};
  Changes changed{};
  for (size_t at = 0; at < groups_ * kGroupWords * width_; at += size_t{kGroupWords} * width_) {
    const size_t words =
        kernels.find_changes(values_.data() + at, base_.data() + at, kGroupWords, {}, positions.data());
    changed.words += words;
    changed.groups += words == 0 ? 0 : 1;
  }
  return changed;
}

// The contexts end at the highest exponent that is common, since magnitudes trail off far below their mode.
void SeriesSample::choose_contexts() {
  constexpr size_t kLooks = 256;
  std::array<uint32_t, kLooks> exponents{};
  for (size_t i = 0; i < kLooks; ++i) {
    const size_t position = i * groups_ * kGroupWords / kLooks | 1;
    exponents[i] = header_.exponent(load_word(base_.data() + position * width_, width_));
  }
  std::ranges::nth_element(exponents, exponents.end() - 3);
  const size_t wanted =
      header_.bits == 0 ? 1 : std::clamp<size_t>(series_groups_ / kGroupsPerContext, 1, kUsefulContexts);
  const size_t exponents_in_use = exponents[kLooks - 3] + 1;
  header_.contexts = std::min(wanted + header_.paired, exponents_in_use);
  header_.lowest = exponents_in_use - header_.contexts;
}

size_t SeriesSample::estimate(SeriesHeader exponent) {
  header_ = exponent;
  choose_contexts();
  const size_t words = groups_ * kGroupWords;
  uint32_t* bins = bins_.reserve(words);
  best_difference_kernels(width_).classify(values_.data(), base_.data(), groups_, header_, bins);
  counts_.fill(0);
  for (size_t i = 0; i < words; ++i) ++counts_[bins[i]];

  // In units of 2^-16 bits.
  uint64_t cost = 0;
  size_t table_bytes = 0;
  for (size_t context = 0; context < header_.contexts; ++context) {
    const Counts counts(&counts_[context * kContextBins], kDifferenceSymbols);
    const uint32_t total = total_of(counts);
    for (uint32_t symbol = 0; symbol < kDifferenceSymbols; ++symbol) {
      if (counts[symbol] == 0) continue;
      const uint32_t raw_bits = SymbolEntry::of(symbol, width_, 0, 0).raw_bits();
      cost += uint64_t{counts[symbol]} * ((raw_bits << 16) + fixed_log2(total) - fixed_log2(counts[symbol]));
      ++table_bytes;
    }
  }
  // Where symbols cost little, a unit for each rare one would be much of the total.
  header_.coarseness = series_groups_ < 512 || cost >> 16 > words ? 3 : 1;
  return sizeof(SeriesHeader) + table_bytes + 2 * (kGroupWords + lanes_in_group(width_)) +
         (cost * series_groups_ / groups_ >> 19);
}

SeriesModel SeriesSample::model() const {
  SeriesModel model{header_, {}};
  for (size_t context = 0; context < header_.contexts; ++context) {
    model.codes[context] = share_units(Counts(&counts_[context * kContextBins], kDifferenceSymbols),
                                       header_.units(), groups_ == series_groups_);
  }
  return model;
}

}  // namespace tidemill::codec

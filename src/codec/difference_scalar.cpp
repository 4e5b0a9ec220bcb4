// The definition of each kernel in difference_kernels.h.
#include "codec/difference_kernels.h"

namespace tidemill::codec {
namespace {

template <typename Word>
struct Scalar {
  static uint32_t at(const std::byte* words, size_t i) { return load<Word>(words + i * sizeof(Word)); }

  static int32_t difference(const std::byte* values, const std::byte* base, size_t i) {
    return static_cast<std::make_signed_t<Word>>(at(values, i) - at(base, i));
  }

  static uint32_t bin(const std::byte* values, const std::byte* base, size_t i, SeriesHeader header) {
    return kContextBins * header.context(at(base, i), i) + difference_symbol(difference(values, base, i));
  }

  static void classify(const std::byte* values, const std::byte* base, size_t groups, SeriesHeader header,
                       uint16_t* bins) {
    for (size_t i = 0; i < groups * kLanes; ++i) bins[i] = bin(values, base, i, header);
  }

  static void encode(const std::byte* values, const std::byte* base, size_t groups, SeriesHeader header,
                     const uint32_t* table, SeriesWriter& writer) {
    for (size_t i = groups * kLanes; i-- > 0;) {
      const SymbolEntry entry{table[bin(values, base, i, header)]};
      uint32_t& state = writer.lanes.ans[i % kLanes];
      if (state >= entry.frequency() << (31 - kSlotBits)) {
        *--writer.coded = static_cast<uint16_t>(state);
        state >>= 16;
      }
      state = state / entry.frequency() * kSlots + state % entry.frequency() + entry.start();

      const uint32_t raw = difference(values, base, i) & ((1U << entry.raw_bits()) - 1);
      uint64_t spare = uint64_t{writer.lanes.spare[i % kLanes]} << entry.raw_bits() | raw;
      if (const int over = static_cast<int>(std::bit_width(spare)) - 33; over >= 0) {
        *--writer.raw = static_cast<uint32_t>(spare >> over);
        spare = 1U << over | (spare & ((1U << over) - 1));
      }
      writer.lanes.spare[i % kLanes] = static_cast<uint32_t>(spare);
    }
  }

  static bool decode(std::byte* values, const std::byte* base, size_t groups, SeriesHeader header,
                     const uint32_t* table, SeriesReader& reader) {
    for (size_t i = 0; i < groups * kLanes; ++i) {
      uint32_t& state = reader.lanes.ans[i % kLanes];
      const uint32_t slot = state % kSlots;
      const SymbolEntry entry{table[(header.context(at(base, i), i) * kSlots + slot) >> header.coarseness]};
      state = state / kSlots * entry.frequency() + slot - entry.start();
      if (state < kLowestState) {
        state = state << 16 | load<uint16_t>(reader.coded);
        reader.coded += 2;
      }

      uint64_t spare = reader.lanes.spare[i % kLanes];
      if (const auto held = static_cast<uint32_t>(std::bit_width(spare)) - 1; held < entry.raw_bits()) {
        spare = (uint64_t{1} << 32 | load<uint32_t>(reader.raw)) << held | (spare - (1U << held));
        reader.raw += 4;
      }
      reader.lanes.spare[i % kLanes] = static_cast<uint32_t>(spare >> entry.raw_bits());
      const uint32_t raw = spare & ((1U << entry.raw_bits()) - 1);
      store(values + i * sizeof(Word),
            static_cast<Word>(at(base, i) + (entry.top() << entry.raw_bits()) + raw));
      if (reader.coded > reader.coded_end || reader.raw > reader.raw_end) return false;
    }
    return true;
  }

  static size_t find_changes(const std::byte* values, const std::byte* base, size_t count,
                             uint32_t* positions) {
    size_t found = 0;
    for (size_t i = 0; i < count; ++i) {
      if (at(values, i) != at(base, i)) positions[found++] = i;
    }
    return found;
  }

  static constexpr DifferenceKernels kKernels{classify, encode, decode, find_changes};
};

}  // namespace

const DifferenceKernels& scalar_difference_kernels(uint32_t width) {
  if (width == 1) return Scalar<uint8_t>::kKernels;
  return width == 2 ? Scalar<uint16_t>::kKernels : Scalar<uint32_t>::kKernels;
}

}  // namespace tidemill::codec

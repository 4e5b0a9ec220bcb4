// The definition of each kernel in difference_kernels.h.
#include "codec/difference_kernels.h"

namespace tidemill::codec {
namespace {

template <typename Word>
struct Scalar {
  static constexpr uint32_t kPerLane = 4 / sizeof(Word);

  static uint32_t at(const std::byte* words, size_t i) { return load<Word>(words + i * sizeof(Word)); }

  static int32_t difference(const std::byte* values, const std::byte* base, size_t i) {
    return static_cast<std::make_signed_t<Word>>(at(values, i) - at(base, i));
  }

  static uint32_t bin(const std::byte* values, const std::byte* base, size_t i, SeriesHeader header) {
    return kContextBins * header.context(at(base, i), i) + difference_symbol(difference(values, base, i));
  }

  static void classify(const std::byte* values, const std::byte* base, size_t groups, SeriesHeader header,
                       uint32_t* bins) {
    for (size_t first = 0; first < groups * kGroupWords; first += kGroupWords) {
      for (uint32_t turn = 0; turn < kGroupWords; ++turn)
        bins[first + turn] = bin(values, base, first + word_of_turn(turn, sizeof(Word)), header);
    }
  }

  static void encode(const std::byte* values, const std::byte* base, size_t groups, SeriesHeader header,
                     const uint32_t* table, SeriesWriter& writer) {
    for (size_t first = groups * kGroupWords; first > 0;) {
      first -= kGroupWords;
      std::array<EncodeEntry, kGroupWords> entries{};
      for (uint32_t turn = kGroupWords; turn-- > 0;) {
        const uint32_t i = word_of_turn(turn, sizeof(Word));
        const EncodeEntry entry = entries[i] = {table[bin(values, base, first + i, header)]};
        uint32_t& state = writer.state.ans[turn];
        if (state >= entry.frequency() << (31 - kSlotBits)) {
          *--writer.coded = static_cast<uint16_t>(state);
          state >>= 16;
        }
        state = state / entry.frequency() * kSlots + state % entry.frequency() + entry.start();
      }
      for (uint32_t i = kGroupWords; i-- > 0;) {
        const uint32_t count = entries[i].raw_bits();
        uint32_t& held = writer.state.held[i / kPerLane];
        const uint64_t bits = uint64_t{writer.state.spare[i / kPerLane]} << count |
                              (difference(values, base, first + i) & ((1U << count) - 1));
        held += count;
        if (held >= 32) {
          held -= 32;
          store(writer.raw, static_cast<uint32_t>(bits >> held));
          writer.raw += 4;
        }
        writer.state.spare[i / kPerLane] = bits & ((1U << held) - 1);
      }
    }
  }

  static bool decode(std::byte* values, const std::byte* base, size_t groups, SeriesHeader header,
                     const uint32_t* table, SeriesReader& reader) {
    for (size_t first = 0; first < groups * kGroupWords; first += kGroupWords) {
      std::array<SymbolEntry, kGroupWords> entries{};
      for (uint32_t turn = 0; turn < kGroupWords; ++turn) {
        const uint32_t i = word_of_turn(turn, sizeof(Word));
        uint32_t& state = reader.state.ans[turn];
        const uint32_t slot = state % kSlots;
        entries[i] = {table[(header.context(at(base, first + i), i) * kSlots + slot) >> header.coarseness]};
        state = state / kSlots * entries[i].frequency() + slot - entries[i].start();
        if (state < kLowestState) {
          state = state << 16 | load<uint16_t>(reader.coded);
          reader.coded += 2;
        }
      }
      for (uint32_t i = 0; i < kGroupWords; ++i) {
        const uint32_t count = entries[i].raw_bits();
        uint32_t& held = reader.state.held[i / kPerLane];
        uint64_t bits = reader.state.spare[i / kPerLane];
        if (held < count) {
          reader.raw -= 4;
          bits |= uint64_t{load<uint32_t>(reader.raw)} << held;
          held += 32;
        }
        held -= count;
        reader.state.spare[i / kPerLane] = static_cast<uint32_t>(bits >> count);
        const uint32_t change = entries[i].top() << count | (bits & ((1U << count) - 1));
        store(values + (first + i) * sizeof(Word), static_cast<Word>(at(base, first + i) + change));
      }
      if (reader.coded > reader.coded_end || reader.raw < reader.raw_end) return false;
    }
    return true;
  }

  static size_t find_changes(const std::byte* values, const std::byte* base, size_t count,
                             Lookahead /*ahead*/, uint32_t* positions) {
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

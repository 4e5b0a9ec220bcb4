// The reference: these loops define the format, and every faster version is tested against them.
#include <algorithm>
#include <array>

#include "codec/kernels.h"
#include "codec/model.h"

namespace tidemill::codec {
namespace {

uint32_t key_of(uint16_t head, AnsHeader header) {
  return head >> header.shift & header.key_mask();
}

Digest digest(Rows rows) {
  Digest result{mix(rows.row_bytes * rows.count), 0};
  uint64_t index = 0;
  for (size_t row = 0; row < rows.count; ++row) {
    for (size_t at = 0; at < rows.row_bytes; at += 8) {
      const uint64_t word = load_word(rows.data + row * rows.stride + at, rows.row_bytes - at);
      result.checksum += checksum_term(word, index++);
      result.used |= word;
    }
  }
  return result;
}

uint64_t sum_terms(const std::byte* data, size_t bytes, uint64_t first_word) {
  uint64_t terms = 0;
  for (size_t at = 0; at < bytes; at += 8)
    terms += checksum_term(load_word(data + at, bytes - at), first_word + at / 8);
  return terms;
}

void split(const std::byte* values, size_t count, uint32_t width, uint32_t limb, std::byte* limbs) {
  for (size_t i = 0; i < count; ++i) {
    limbs[2 * i] = values[i * width + 2 * limb];
    limbs[2 * i + 1] = width == 1 ? std::byte{0} : values[i * width + 2 * limb + 1];
  }
}

void join(const std::byte* const* limbs, size_t count, uint32_t width, std::byte* values) {
  for (size_t i = 0; i < count; ++i) {
    for (size_t byte = 0; byte < width; ++byte) values[i * width + byte] = limbs[byte / 2][2 * i + byte % 2];
  }
}

void pack(const uint16_t* limbs, size_t groups, uint32_t mask, std::byte* planes) {
  for (size_t group = 0; group < groups; ++group, limbs += kLanes) {
    for (uint32_t rest = mask; rest != 0; rest &= rest - 1, planes += 4) {
      const int bit = std::countr_zero(rest);
      uint32_t plane = 0;
      for (uint32_t lane = 0; lane < kLanes; ++lane) plane |= (limbs[lane] >> bit & 1U) << lane;
      store(planes, plane);
    }
  }
}

void unpack(const std::byte* planes, size_t groups, uint32_t mask, uint16_t* limbs) {
  for (size_t group = 0; group < groups; ++group, limbs += kLanes) {
    std::fill_n(limbs, kLanes, 0);
    for (uint32_t rest = mask; rest != 0; rest &= rest - 1, planes += 4) {
      const int bit = std::countr_zero(rest);
      const auto plane = load<uint32_t>(planes);
      for (uint32_t lane = 0; lane < kLanes; ++lane) limbs[lane] |= (plane >> lane & 1U) << bit;
    }
  }
}

KeySum sum_keys(const uint16_t* heads, size_t count, AnsHeader header) {
  KeySum result{0, 0};
  for (size_t i = 0; i < count; ++i) {
    result.sum += key_of(heads[i], header);
    result.nonzero += key_of(heads[i], header) != 0;
  }
  return result;
}

void add_deviations(const uint16_t* heads, size_t count, AnsHeader header, uint16_t mean, int16_t* sums) {
  for (size_t i = 0; i < count; ++i) sums[i] += deviation(key_of(heads[i], header), mean);
}

void to_symbols(const uint16_t* heads, size_t count, AnsHeader header, uint16_t base,
                const int16_t* col_terms, uint16_t* symbols) {
  for (size_t i = 0; i < count; ++i) {
    symbols[i] = symbol_of(key_of(heads[i], header), base + (col_terms ? col_terms[i] : 0), header.window);
  }
}

void to_heads(const uint16_t* symbols, size_t count, AnsHeader header, uint16_t base,
              const int16_t* col_terms, uint16_t* heads) {
  for (size_t i = 0; i < count; ++i) {
    uint32_t key = symbols[i];
    if (key != 0 && key < kEscaped) key += base + (col_terms ? col_terms[i] : 0) - 1;
    heads[i] |= (key & header.key_mask()) << header.shift;
  }
}

Scan scan(const std::byte* values, size_t count, uint64_t first_word, size_t /*ahead*/, AnsHeader header,
          uint16_t* heads, std::byte* low) {
  const uint32_t width = low ? 4 : 2;
  if (low) split(values, count, width, 0, low);
  split(values, count, width, width / 2 - 1, reinterpret_cast<std::byte*>(heads));
  return {sum_terms(values, count * width, first_word), digest({values, count * width}).used,
          sum_keys(heads, count, header)};
}

uint64_t assemble(std::span<const Run> runs, AnsHeader header, const uint16_t* symbols, const uint16_t* plain,
                  const std::byte* low) {
  uint64_t terms = 0;
  for (const Run& run : runs) {
    std::byte* to = run.values;
    for (size_t i = 0; i < run.count; ++i, to += 2) {
      if (low) store(std::exchange(to, to + 2), load<uint16_t>(std::exchange(low, low + 2)));
      uint16_t head = *plain++;
      to_heads(symbols++, 1, header, run.base, run.col_terms ? run.col_terms + i : nullptr, &head);
      store(to, head);
    }
    terms += sum_terms(run.values, to - run.values, run.first_word);
  }
  return terms;
}

// The decoder's steps undone, last first.
uint16_t* encode(const uint16_t* symbols, const uint16_t* heads, size_t groups, AnsHeader header,
                 const uint32_t* table, uint16_t* end) {
  std::array<uint32_t, kLanes> states;
  states.fill(kLowestState);
  for (size_t first = groups * kLanes; first > 0;) {
    first -= kLanes;
    for (size_t lane = kLanes; lane-- > 0;) {
      if (symbols[first + lane] == header.escape()) *--end = key_of(heads[first + lane], header);
    }
    for (size_t lane = kLanes; lane-- > 0;) {
      const uint32_t entry = table[symbols[first + lane]];
      const uint32_t frequency = entry & 0xFFFF;
      uint32_t& state = states[lane];
      if (state >= frequency << (31 - kSlotBits)) {
        *--end = static_cast<uint16_t>(state);
        state >>= 16;
      }
      state = state / frequency * kSlots + state % frequency + (entry >> 16);
    }
  }
  std::memcpy(end - kStateWords, states.data(), sizeof states);
  return end - kStateWords;
}

void make_decode_table(const Starts& starts, AnsHeader header, uint32_t* table) {
  for (uint32_t symbol = 0; symbol < header.symbols(); ++symbol) {
    for (uint32_t slot = starts[symbol]; slot < starts[symbol + 1]; ++slot) {
      table[slot] = decode_entry(starts, symbol, slot);
    }
  }
}

void decode(std::span<Cursor> cursors, size_t groups, AnsHeader header, const uint32_t* table) {
  for (Cursor& cursor : cursors) {
    const auto next_word = [&] { return load<uint16_t>(std::exchange(cursor.next, cursor.next + 2)); };
    for (uint16_t* symbols = cursor.symbols; symbols != cursor.symbols + groups * kLanes; symbols += kLanes) {
      for (size_t lane = 0; lane < kLanes; ++lane) {
        uint32_t& state = cursor.states[lane];
        const uint32_t entry = table[state % kSlots];
        symbols[lane] = entry & 0xFF;
        state = (entry >> 20) * (state / kSlots) + (entry >> 8 & 0xFFF);
        if (state < kLowestState) state = state << 16 | next_word();
      }
      for (size_t lane = 0; lane < kLanes; ++lane) {
        if (symbols[lane] == header.escape()) symbols[lane] = kEscaped | next_word();
      }
    }
  }
}

}  // namespace

const Kernels& scalar_kernels() {
  static constexpr Kernels kKernels{digest,   scan,   assemble,          split,          join,
                                    pack,     unpack, sum_keys,          add_deviations, to_symbols,
                                    to_heads, encode, make_decode_table, decode};
  return kKernels;
}

}  // namespace tidemill::codec

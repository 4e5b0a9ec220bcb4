// The codec's inner loops on the host. scalar_kernels.cpp defines what each does; simd_kernels.cpp does the
// same for each instruction set, with the same results.
//
// std::byte pointers are the caller's memory: unaligned, and touched only within the stated size.
// uint16_t and int16_t pointers are scratch, which may be read and written up to kOverrun items further.
#pragma once

#include <array>
#include <cstring>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "base/buffer.h"
#include "codec/format.h"

namespace tidemill::codec {

inline constexpr size_t kOverrun = 64;
// The decoder takes this many values of a stream through every stage before the next, so they stay in cache.
inline constexpr size_t kBlock = 4096;
// Marks a decoded symbol that is an escaped key itself.
inline constexpr uint16_t kEscaped = 0x8000;

struct Rows {
  const std::byte* data;
  size_t row_bytes;
  size_t count = 1;
  size_t stride = 0;

  // The hardware's own prefetch stops at each page, and cannot guess where the next row starts.
  size_t prefetch_distance() const { return count > 1 && stride != row_bytes ? stride : 4096; }
};

struct Digest {
  uint64_t checksum;
  // The OR of all 8-byte words.
  uint64_t used;
};

struct KeySum {
  uint32_t sum;
  uint32_t nonzero;
};

// What one pass over a row tells the encoder. `terms` is the row's part of the tile's checksum.
struct Scan {
  uint64_t terms;
  uint64_t used;
  KeySum keys;
};

// Values within one row, and what `assemble` needs to know of it.
struct Run {
  std::byte* values;
  // The index of their first 8-byte word, for the checksum.
  uint64_t first_word;
  // May be null.
  const int16_t* col_terms;
  uint32_t count;
  uint16_t base;
};

// A stream that is being decoded.
struct Cursor {
  std::array<uint32_t, kLanes> states;
  const std::byte* next;
  uint16_t* symbols;
  // Where these values will be stored, and how far that moves a group. Only a hint, for prefetching.
  uintptr_t destination;
  size_t group_bytes;
};

// The address need not be valid.
inline void prefetch(const std::byte* data, size_t ahead) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(data) + ahead));
}

// Only as far as the second-level cache.
inline void prefetch_later(const std::byte* data, size_t ahead) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(data) + ahead), 0, 2);
}

inline void prefetch_destination(Cursor& cursor) {
  cursor.destination += cursor.group_bytes;
  __builtin_prefetch(reinterpret_cast<const void*>(cursor.destination - cursor.group_bytes), 1, 2);
  __builtin_prefetch(reinterpret_cast<const void*>(cursor.destination - 1), 1, 2);
}

// The most streams that are decoded side by side, to hide each one's latency.
inline constexpr size_t kMaxCursors = 4;
// No group reads further than this from where it starts.
inline constexpr size_t kGroupReach = 4 * kLanes;

// Whether to use `scan` and `assemble`. They take what is left after a row's whole vectors a value at a time,
// which in a short row costs more than the single pass saves.
constexpr bool suits_one_pass(Grid grid) {
  return (grid.width == 2 || grid.width == 4) && (grid.cols % kLanes == 0 || grid.cols >= 256);
}

// A head is the limb of a value that holds its key. A group is kLanes values.
struct Kernels {
  Digest (*digest)(Rows rows);

  // For values of 2 bytes, or of 4 when `low` is not null: `digest`, `split` and `sum_keys` in one pass. It
  // prefetches from `ahead` bytes further on.
  Scan (*scan)(const std::byte* values, size_t count, uint64_t first_word, size_t ahead, AnsHeader header,
               uint16_t* heads, std::byte* low);
  // Its inverse, for runs that follow one another in `symbols`, `plain` and `low`: `to_heads`, `join` and
  // `digest` in one pass. `plain` has the heads' other bits. Returns the sum of the checksum's terms.
  uint64_t (*assemble)(std::span<const Run> runs, AnsHeader header, const uint16_t* symbols,
                       const uint16_t* plain, const std::byte* low);

  // One limb of each value, and back from all limbs. Both sides are exact in size.
  void (*split)(const std::byte* values, size_t count, uint32_t width, uint32_t limb, std::byte* limbs);
  void (*join)(const std::byte* const* limbs, size_t count, uint32_t width, std::byte* values);

  // The bits of `mask` as planes, and back, where the other bits are zero.
  void (*pack)(const uint16_t* limbs, size_t groups, uint32_t mask, std::byte* planes);
  void (*unpack)(const std::byte* planes, size_t groups, uint32_t mask, uint16_t* limbs);

  KeySum (*sum_keys)(const uint16_t* heads, size_t count, AnsHeader header);
  // Adds to each sum its key's clamped distance from `mean`, unless the key is zero.
  void (*add_deviations)(const uint16_t* heads, size_t count, AnsHeader header, uint16_t mean, int16_t* sums);

  // The prediction is `base` plus the column's term. `col_terms` may be null.
  void (*to_symbols)(const uint16_t* heads, size_t count, AnsHeader header, uint16_t base,
                     const int16_t* col_terms, uint16_t* symbols);
  // ORs the keys in.
  void (*to_heads)(const uint16_t* symbols, size_t count, AnsHeader header, uint16_t base,
                   const int16_t* col_terms, uint16_t* heads);

  // Writes a stream that stops just before `end`, and returns its start. There is room before `end` for two
  // words a value, the states and kOverrun. `table` has kMaxSymbols entries.
  uint16_t* (*encode)(const uint16_t* symbols, const uint16_t* heads, size_t groups, AnsHeader header,
                      const uint32_t* table, uint16_t* end);

  // Fills a table of kSlots entries, in whatever form this set's `decode` reads.
  void (*make_decode_table)(const Starts& starts, AnsHeader header, uint32_t* table);
  // Advances each cursor by `groups`. It checks no bounds: kGroupReach bytes a group must be readable.
  void (*decode)(std::span<Cursor> cursors, size_t groups, AnsHeader header, const uint32_t* table);
};

const Kernels& scalar_kernels();
// The fastest that this machine runs.
const Kernels& best_kernels();

// For tests and benchmarks: the instruction sets that this machine runs, the best first and "scalar" last,
// and a switch for the whole process that coders made later obey. An empty name restores the best.
std::vector<std::string> instruction_sets();
void use_instruction_set(std::string_view name);

template <typename T>
T load(const std::byte* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <typename T>
void store(std::byte* to, const T& value) {
  std::memcpy(to, &value, sizeof value);
}

// Up to 8 bytes, padded with zeros.
inline uint64_t load_word(const std::byte* from, size_t available) {
  if (available >= 8) return load<uint64_t>(from);
  uint64_t word = 0;
  std::memcpy(&word, from, available);
  return word;
}

// Gives each of the lanes in `escapes` its word, and returns where the stream goes on.
inline const std::byte* read_escapes(uint32_t escapes, const std::byte* next, uint16_t* symbols) {
  for (; escapes != 0; escapes &= escapes - 1, next += 2) [[unlikely]] {
      symbols[std::countr_zero(escapes)] = kEscaped | load<uint16_t>(next);
    }
  return next;
}

// Grows on demand and is not cleared, so that a coder that sees only small tiles stays cheap.
template <typename T>
class Scratch {
 public:
  T* reserve(size_t count) {
    if (count + kOverrun > capacity_) {
      items_.reset(new (kAlignment) T[count + kOverrun]);
      capacity_ = count + kOverrun;
      populate_if_fresh({reinterpret_cast<std::byte*>(items_.get()), count * sizeof(T)});
    }
    return items_.get();
  }
  T* data() const { return items_.get(); }

 private:
  static constexpr std::align_val_t kAlignment{64};
  struct Free {
    void operator()(T* items) const { operator delete[](items, kAlignment); }
  };
  std::unique_ptr<T, Free> items_;
  size_t capacity_ = 0;
};

}  // namespace tidemill::codec

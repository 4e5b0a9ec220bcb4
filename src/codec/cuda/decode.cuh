// Kernel::kDecode and Kernel::kCheck, for one job and one block. No field of the chunk is trusted.
#pragma once

#include "codec/chunk.h"
#include "codec/cuda/sweep.cuh"

namespace tidemill::codec::cuda {

// Two groups read at most half of this many words.
inline constexpr uint32_t kRingWords = 8 * kLanes;

struct DecodeMemory {
  Model model;
  Totals totals;
  uint32_t slots[kSlots];
  uint16_t rings[kWarps][kRingWords];
  bool table_is_valid;
};

// One warp's stream. Its words pass through shared memory, which keeps global loads off the states' path.
struct StreamReader {
  const uint16_t* words;
  uint32_t count;
  uint16_t* ring;
  uint32_t state;
  uint32_t next = kStateWords;
  uint32_t loaded = kStateWords;

  __device__ void refill() {
    if (loaded - next >= kRingWords / 2) return;
    __syncwarp();
#pragma unroll
    for (uint32_t i = 0; i < kRingWords / 2; i += kLanes) {
      const uint32_t word = loaded + i + lane();
      ring[word % kRingWords] = word < count ? words[word] : 0;
    }
    loaded += kRingWords / 2;
    __syncwarp();
  }

  // Meaningful only in lanes that ask.
  __device__ uint32_t pull(bool mine) {
    const uint32_t lanes = __ballot_sync(kAllLanes, mine);
    const uint32_t word = mine ? ring[(next + rank_among(lanes)) % kRingWords] : 0;
    next += __popc(lanes);
    return word;
  }

  __device__ uint32_t get(uint32_t prediction, const AnsHeader& header, const DecodeMemory& memory) {
    const uint32_t entry = memory.slots[state % kSlots];
    const uint32_t symbol = entry & 0xFF;
    state = (entry >> 20) * (state / kSlots) + (entry >> 8 & 0xFFF);
    const bool starved = state < kLowestState;
    const uint32_t word = pull(starved);
    if (starved) state = state << 16 | word;
    const bool escaped = symbol == header.escape();
    const uint32_t key = pull(escaped);
    return (escaped ? key : symbol == 0 ? 0 : prediction + symbol - 1) & header.key_mask();
  }
};

// For each limb, this lane's share of two groups' planes.
template <typename T>
struct Planes {
  static constexpr uint32_t kLimbs = (sizeof(T) + 1) / 2;
  uint32_t words[kLimbs];

  __device__ static Planes read(uint32_t group, bool has_second, const AnsHeader& header, const Model& model,
                                std::byte* chunk) {
    Planes result{};
#pragma unroll
    for (uint32_t limb = 0; limb < kLimbs; ++limb) {
      const uint32_t plain = header.plain_in(limb);
      std::byte* planes = chunk + (model.plane_offsets[limb] + 4 * group * __popc(plain));
      const int word = plane_word(plain, has_second);
      if (word >= 0) result.words[limb] = *at<uint32_t>(planes, 4 * word);
    }
    return result;
  }

  // The plain bits of this lane's two values.
  __device__ void spread(const AnsHeader& header, T (&values)[2]) const {
#pragma unroll
    for (uint32_t limb = 0; limb < kLimbs; ++limb) {
      uint32_t both = words[limb];
      if (header.plain_in(limb) == 0xFFFF) {
        // Whole limbs were read two to a lane.
        const uint32_t first = __shfl_sync(kAllLanes, both, lane() / 2) >> 16 * (lane() % 2);
        const uint32_t second = __shfl_sync(kAllLanes, both, 16 + lane() / 2) >> 16 * (lane() % 2);
        both = (first & 0xFFFF) | second << 16;
      } else if (header.plain_in(limb) != 0) {
        both = transpose(both);
      }
      values[0] |= static_cast<T>(both & 0xFFFF) << 16 * limb;
      values[1] |= static_cast<T>(both >> 16) << 16 * limb;
    }
  }
};

// Whether this warp's stream ended where, and in the states that, it should.
template <typename T>
__device__ inline bool decode_stream(std::byte* chunk, const uint16_t* words, uint32_t count, Grid grid,
                                     Strided to, DecodeMemory& memory) {
  const Model& model = memory.model;
  const AnsHeader header = model.header;
  const Divider cols = Divider::by(grid.cols);
  const uint32_t total = model.layout.values;
  const uint32_t end = model.end_group(common_warp());
  StreamReader reader{words, count, memory.rings[warp()],
                      words[2 * lane()] | uint32_t{words[2 * lane() + 1]} << 16};

  uint32_t group = model.first_group(common_warp());
  for (auto ahead = Planes<T>::read(group, group + 1 < end, header, model, chunk); group < end; group += 2) {
    T values[2] = {};
    ahead.spread(header, values);
    if (group + 2 < end) ahead = Planes<T>::read(group + 2, group + 3 < end, header, model, chunk);
    reader.refill();
#pragma unroll
    for (uint32_t half = 0; half < 2; ++half) {
      if (group + half == end) break;
      const uint32_t index = (group + half) * kLanes + lane();
      const Position value = cols.split(lesser(index, total - 1));
      const auto key = static_cast<T>(reader.get(model.predict(header, value), header, memory));
      const uint32_t row = header.has(kHasRowMap) ? model.live[value.row] : value.row;
      if (index >= total) continue;
      *at<T>(to.data, row * to.stride + value.col * sizeof(T)) =
          values[half] | key << (16 * header.limb + header.shift);
    }
  }
  return reader.next == count && reader.state == kLowestState;
}

// Stores `value` throughout every row, or every row whose bit in `spared` is clear.
__device__ inline void fill_rows(Grid grid, Strided to, uint64_t value, const uint32_t* spared) {
  const Divider cols = Divider::by(grid.cols);
  with_value_type(grid.width, [&](auto type) {
#pragma unroll 1
    for (uint32_t i = threadIdx.x; i < grid.rows * grid.cols; i += kThreads) {
      const Position place = cols.split(i);
      if (spared != nullptr && (spared[place.row / 32] >> place.row % 32 & 1) != 0) continue;
      *at<decltype(type)>(to.data, place.row * to.stride + place.col * sizeof type) = value;
    }
  });
}

// Whether the side data is valid. Every thread gets the same answer.
__device__ inline bool read_model(std::byte* chunk, uint32_t size, Grid grid, DecodeMemory& memory) {
  Model& model = memory.model;
  if (size < kRowMapOffset) return false;
  const AnsHeader header = *at<AnsHeader>(chunk, kChunkHeaderBytes);
  if (!header.suits(grid) || size < planes_offset(grid, header)) return false;
  if (header.has(kHasRowMap)) {
    for (uint32_t i = threadIdx.x; i < pieces(grid.rows, 32); i += kThreads) {
      const uint32_t beyond = 32 - lesser(grid.rows - 32 * i, 32);
      model.row_map[i] = *at<uint32_t>(chunk, kRowMapOffset + 4 * i) << beyond >> beyond;
    }
    model.list_live_rows(grid.rows);
  }
  const AnsLayout& layout = model.layout;
  if (threadIdx.x == 0) {
    model.header = header;
    if (!header.has(kHasRowMap)) model.live_rows = grid.rows;
    model.lay_out(grid);
    memory.table_is_valid = size >= layout.streams &&
                            read_table(at<uint8_t>(chunk, layout.table), header.symbols(), model.starts);
  }
  __syncthreads();
  if (!memory.table_is_valid) return false;

  for (uint32_t symbol = warp(); symbol < header.symbols(); symbol += kWarps) {
    for (uint32_t slot = model.starts[symbol] + lane(); slot < model.starts[symbol + 1]; slot += kLanes) {
      memory.slots[slot] = decode_entry(model.starts, symbol, slot);
    }
  }
  for (uint32_t i = threadIdx.x; i < (layout.col_terms - layout.row_terms) / 2; i += kThreads) {
    model.row_terms[i] = *at<uint16_t>(chunk, layout.row_terms + 2 * i);
  }
  for (uint32_t i = threadIdx.x; i < layout.table - layout.col_terms; i += kThreads) {
    model.col_terms[i] = *at<int8_t>(chunk, layout.col_terms + i);
  }
  __syncthreads();
  return true;
}

__device__ inline bool read_ans(std::byte* chunk, uint32_t size, Grid grid, Strided to,
                                DecodeMemory& memory) {
  if (!read_model(chunk, size, grid, memory)) return false;
  const AnsLayout& layout = memory.model.layout;
  uint32_t end = layout.streams;
  uint32_t home = 0;
  uint32_t count = 0;
  for (uint32_t stream = 0; stream < layout.stream_count; ++stream) {
    const uint32_t words = *at<uint16_t>(chunk, layout.directory + 2 * stream);
    if (words < kStateWords) return false;
    home = stream == warp() ? end : home;
    count = stream == warp() ? words : count;
    end += 2 * words;
  }
  if (end != size) return false;

  if (memory.model.header.has(kHasRowMap)) fill_rows(grid, to, 0, memory.model.row_map);
  bool whole = true;
  if (common_warp() < layout.stream_count) {
    with_value_type(grid.width, [&](auto type) {
      whole = decode_stream<decltype(type)>(chunk, at<uint16_t>(chunk, home), count, grid, to, memory);
    });
  }
  return __syncthreads_and(whole) != 0;
}

__device__ inline bool decode_chunk(const Job& job, Strided to, DecodeMemory& memory) {
  const Grid grid = job.grid;
  const uint32_t size = job.chunk_bytes;
  if (size < kChunkHeaderBytes || size > grid.bytes() + kMaxChunkOverhead) return false;
  if (stored_checksum(job.chunk, size, memory.totals) != *at<uint64_t>(job.chunk, 0)) return false;
  const auto method = static_cast<Method>(job.chunk[8]);
  std::byte* payload = job.chunk + kChunkHeaderBytes;

  // Where the values are once decoded. The last sweep checks them, and moves them home if need be.
  Strided values = to;
  if (method == Method::kAns) {
    if (!read_ans(job.chunk, size, grid, to, memory)) return false;
  } else if (method == Method::kConstant && size == kChunkHeaderBytes + grid.width) {
    fill_rows(grid, to, read_word(payload, grid.width), nullptr);
  } else if (method == Method::kRaw && size == kChunkHeaderBytes + grid.bytes()) {
    values = {payload, grid.row_bytes()};
  } else if (method == Method::kZstd) {
    values = {job.spare, grid.row_bytes()};
  } else {
    return false;
  }
  sweep(values, grid.rows, grid.row_bytes(), values.data == to.data ? Strided{} : to, nullptr, memory.totals);
  return memory.totals.checksum >> 8 == *at<uint64_t>(job.chunk, 8) >> 8;
}

__device__ inline void decode_job(Job& job, bool only_check, DecodeMemory& memory) {
  const Strided to = only_check ? Strided{job.spare, job.grid.row_bytes()} : Strided{job.tile, job.stride};
  const bool intact = decode_chunk(job, to, memory);
  if (threadIdx.x == 0) job.intact = intact;
}

}  // namespace tidemill::codec::cuda

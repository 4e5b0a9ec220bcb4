// Kernel::kEncode and Kernel::kAdoptFrame, for one job and one block.
#pragma once

#include "codec/cuda/statistics.cuh"

namespace tidemill::codec::cuda {

// One warp's stream, written backwards from the end of its slot.
struct StreamWriter {
  uint16_t* slot;
  // Negative once the stream has outgrown the slot.
  int next;
  uint32_t state;

  __device__ void push(bool mine, uint32_t word) {
    const uint32_t lanes = __ballot_sync(kAllLanes, mine);
    next -= __popc(lanes);
    if (mine && next >= 0) slot[next + rank_among(lanes)] = word;
  }

  __device__ void put(uint32_t key, uint32_t prediction, const AnsHeader& header,
                      const EncodeMemory& memory) {
    const uint32_t symbol = symbol_of(key, prediction, header.window);
    const EncodeMemory::Symbol coded = memory.symbols[symbol];
    const uint32_t frequency = coded.entry & 0xFFFF;
    push(symbol == header.escape(), key);
    const bool full = state >= frequency << (31 - kSlotBits);
    push(full, state);
    const Position parts = Divider{frequency, coded.reciprocal}.split(full ? state >> 16 : state);
    state = parts.row * kSlots + parts.col + (coded.entry >> 16);
  }

  __device__ void finish() {
    next -= kStateWords;
    if (next < 0) return;
    slot[next + 2 * lane()] = state;
    slot[next + 2 * lane() + 1] = state >> 16;
  }
};

// This lane's values in two neighbouring groups.
template <typename T>
struct Pair {
  T values[2];
  uint32_t predictions[2];
};

template <typename T>
__device__ inline void write_planes(const Pair<T>& pair, uint32_t group, bool has_second,
                                    const AnsHeader& header, const Model& model, std::byte* chunk) {
#pragma unroll
  for (uint32_t limb = 0; limb < (sizeof(T) + 1) / 2; ++limb) {
    const uint32_t plain = header.plain_in(limb);
    const uint32_t first = static_cast<uint16_t>(pair.values[0] >> 16 * limb);
    const uint32_t second = static_cast<uint16_t>(pair.values[1] >> 16 * limb);
    std::byte* planes = chunk + (model.plane_offsets[limb] + 4 * group * __popc(plain));
    if (plain == 0xFFFF) {
      *at<uint16_t>(planes, 2 * lane()) = first;
      if (has_second) *at<uint16_t>(planes, 2 * (kLanes + lane())) = second;
    } else if (plain != 0) {
      const uint32_t plane = transpose(first | second << 16);
      const int word = plane_word(plain, has_second);
      if (word >= 0) *at<uint32_t>(planes, 4 * word) = plane;
    }
  }
}

// Writes this warp's planes to the chunk and its stream to its slot, and returns the stream's words.
template <typename T>
__device__ inline uint32_t encode_stream(LiveRows rows, std::byte* chunk, uint16_t* slot,
                                         const EncodeMemory& memory) {
  const Model& model = memory.model;
  const AnsHeader header = model.header;
  const Divider cols = Divider::by(rows.grid.cols);
  const uint32_t values = model.layout.values;
  const auto read = [&](uint32_t group) {
    Pair<T> pair{};
#pragma unroll
    for (uint32_t half = 0; half < 2; ++half) {
      const uint32_t index = (group + half) * kLanes + lane();
      if (index >= values) continue;
      const Position value = cols.split(index);
      pair.values[half] = *at<T>(rows.row(value.row), value.col * sizeof(T));
      pair.predictions[half] = model.predict(header, value);
    }
    return pair;
  };
  const auto key = [&](T value) {
    return static_cast<uint32_t>(value >> (16 * header.limb + header.shift)) & header.key_mask();
  };

  StreamWriter writer{slot, static_cast<int>(slot_words(rows.grid)), kLowestState};
  const uint32_t first = model.first_group(common_warp());
  const uint32_t end = model.end_group(common_warp());
  uint32_t group = (end - 1) & ~1U;
  // The next pair is on its way from memory while this one is coded.
  for (Pair<T> ahead = read(group);; group -= 2) {
    const Pair<T> pair = ahead;
    if (group > first) ahead = read(group - 2);
    write_planes(pair, group, group + 1 < end, header, model, chunk);
    if (group + 1 < end) writer.put(key(pair.values[1]), pair.predictions[1], header, memory);
    writer.put(key(pair.values[0]), pair.predictions[0], header, memory);
    if (group == first) break;
  }
  writer.finish();
  return slot_words(rows.grid) - writer.next;
}

__device__ inline void write_side_data(const Model& model, std::byte* chunk) {
  const AnsLayout& layout = model.layout;
  for (uint32_t i = threadIdx.x; i < (layout.planes - kRowMapOffset) / 4; i += kThreads) {
    *at<uint32_t>(chunk, kRowMapOffset + 4 * i) = model.row_map[i];
  }
  for (uint32_t i = threadIdx.x; i < (layout.col_terms - layout.row_terms) / 2; i += kThreads) {
    *at<uint16_t>(chunk, layout.row_terms + 2 * i) = model.row_terms[i];
  }
  for (uint32_t i = threadIdx.x; i < layout.table - layout.col_terms; i += kThreads) {
    *at<int8_t>(chunk, layout.col_terms + i) = model.col_terms[i];
  }
  if (threadIdx.x != 0) return;
  *at<AnsHeader>(chunk, kChunkHeaderBytes) = model.header;
  for (uint32_t i = layout.table + model.header.symbols(); i < layout.streams; ++i) chunk[i] = std::byte{0};
  write_table(model.starts, model.header.symbols(), at<uint8_t>(chunk, layout.table));
}

// The chunk's size, or 0 if it would be no smaller than the tile.
__device__ inline uint32_t write_ans(const Job& job, LiveRows rows, EncodeMemory& memory) {
  const AnsLayout& layout = memory.model.layout;
  const uint32_t capacity = slot_words(rows.grid);
  write_side_data(memory.model, job.chunk);
  if (common_warp() < layout.stream_count) {
    with_value_type(rows.grid.width, [&](auto type) {
      uint16_t* slot = at<uint16_t>(job.spare, 2 * warp() * capacity);
      const uint32_t words = encode_stream<decltype(type)>(rows, job.chunk, slot, memory);
      if (lane() == 0) memory.stream_words[warp()] = words;
    });
  }
  __syncthreads();

  uint32_t size = layout.streams;
  uint32_t home = 0;
  for (uint32_t stream = 0; stream < layout.stream_count; ++stream) {
    if (memory.stream_words[stream] > capacity) return 0;
    if (stream == warp()) home = size;
    size += 2 * memory.stream_words[stream];
  }
  if (size >= rows.grid.bytes()) return 0;
  if (warp() < layout.stream_count) {
    const uint32_t words = memory.stream_words[warp()];
    const uint16_t* __restrict__ from = at<uint16_t>(job.spare, 2 * ((warp() + 1) * capacity - words));
    uint16_t* __restrict__ to = at<uint16_t>(job.chunk, home);
    if (lane() == 0) *at<uint16_t>(job.chunk, layout.directory + 2 * warp()) = words;
#pragma unroll 8
    for (uint32_t i = lane(); i < words; i += kLanes) to[i] = from[i];
  }
  return size;
}

// The original checksum is in place already.
__device__ inline void seal(Job& job, Method method, uint32_t size, Totals& totals) {
  if (threadIdx.x == 0) job.chunk[8] = static_cast<std::byte>(method);
  const uint64_t stored = stored_checksum(job.chunk, size, totals);
  if (threadIdx.x != 0) return;
  *at<uint64_t>(job.chunk, 0) = stored;
  job.chunk_bytes = size;
}

__device__ inline void store_payload(Job& job, Method method, std::byte* from, uint32_t bytes,
                                     Totals& totals) {
  copy_bytes(from, bytes, job.chunk + kChunkHeaderBytes, totals);
  seal(job, method, kChunkHeaderBytes + bytes, totals);
}

__device__ inline void encode_job(Job& job, EncodeMemory& memory) {
  const Grid grid = job.grid;
  memory.clear();
  sweep({job.tile, job.stride}, grid.rows, grid.row_bytes(), {job.copy, grid.row_bytes()},
        grid.rows <= kMaxTerms ? memory.nonzero_rows : nullptr, memory.totals);
  if (threadIdx.x == 0) job.checksum = memory.totals.checksum;
  if (job.only_checksum) return;
  if (threadIdx.x == 0) *at<uint64_t>(job.chunk, 8) = memory.totals.checksum;
  const uint64_t used = Survey::fold(memory.totals.ones, grid.width);
  const bool automatic = job.codec == Codec::kAuto;
  const bool modelled = automatic || job.codec == Codec::kAns;
  const bool constant = modelled && (used & Survey::fold(memory.totals.zeros, grid.width)) == 0;
  const bool wants_zstd =
      job.codec == Codec::kZstd || (automatic && !constant && always_try_zstd(grid, job.layout));
  if (threadIdx.x == 0) job.wants_zstd = wants_zstd;
  if (wants_zstd && !job.has_nvcomp) return;
  if (constant) return store_payload(job, Method::kConstant, job.copy, grid.width, memory.totals);

  if (modelled && grid.bytes() >= kMinAnsBytes) {
    const Survey survey{grid, job.layout, map_rows(grid.rows, memory), used};
    const LiveRows rows{job.copy, grid, survey.live_rows < grid.rows ? memory.model.live : nullptr};
    if (automatic && finds_repeats(survey, rows, memory)) {
      // The host tries both zstd and ANS on such a tile, and keeps the smaller.
      if (threadIdx.x == 0) job.wants_zstd = true;
      return;
    }
    find_terms(survey, rows, memory.model);
    const uint32_t size = choose_model(survey, rows, memory) ? write_ans(job, rows, memory) : 0;
    if (size != 0) return seal(job, Method::kAns, size, memory.totals);
  }
  store_payload(job, Method::kRaw, job.copy, job.grid.bytes(), memory.totals);
}

__device__ inline void adopt_frame(Job& job, Totals& totals) {
  if (job.frame_bytes != 0) store_payload(job, Method::kZstd, job.spare, job.frame_bytes, totals);
}

}  // namespace tidemill::codec::cuda

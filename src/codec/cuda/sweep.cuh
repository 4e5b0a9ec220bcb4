// One pass of a whole block over rows of bytes: their checksum, which bits occur, and optionally a copy.
#pragma once

#include "codec/cuda/block.cuh"

namespace tidemill::codec::cuda {

struct Totals {
  unsigned long long checksum;
  // The OR of all words, and of their complements.
  unsigned long long ones;
  unsigned long long zeros;
};

struct Strided {
  std::byte* data;
  uint64_t stride;

  __device__ std::byte* row(uint32_t index) const { return data + index * stride; }
  // Every row is aligned to the lowest bit that is set here.
  __device__ uint32_t address_bits(uint32_t rows) const {
    return reinterpret_cast<uintptr_t>(data) | (rows > 1 ? stride : 0);
  }
};

// Up to 8 bytes, with any alignment.
__device__ inline uint64_t read_word(std::byte* from, uint32_t bytes) {
  uint64_t word = 0;
#pragma unroll 1
  for (uint32_t i = 0; i < bytes; ++i) word |= uint64_t{*at<uint8_t>(from, i)} << 8 * i;
  return word;
}

__device__ inline void write_word(std::byte* to, uint32_t bytes, uint64_t word) {
#pragma unroll 1
  for (uint32_t i = 0; i < bytes; ++i) *at<uint8_t>(to, i) = word >> 8 * i;
}

// What a thread takes at once from rows that are aligned to Unit: one word, or two if a Unit is that large.
template <typename Unit>
struct Piece {
  static constexpr uint32_t kWords = pieces(sizeof(Unit), 8);
  static constexpr uint32_t kBytes = 8 * kWords;
  Vector<uint64_t, kWords> words;

  __device__ static Piece read(std::byte* from) {
    if constexpr (sizeof(Unit) == kBytes) {
      return *at<Piece>(from, 0);
    } else {
      uint64_t word = 0;
#pragma unroll
      for (uint32_t i = 0; i < kBytes; i += sizeof(Unit)) word |= uint64_t{*at<Unit>(from, i)} << 8 * i;
      return {{word}};
    }
  }

  __device__ void write(std::byte* to) const {
    if constexpr (sizeof(Unit) == kBytes) {
      *at<Piece>(to, 0) = *this;
    } else {
#pragma unroll
      for (uint32_t i = 0; i < kBytes; i += sizeof(Unit)) *at<Unit>(to, i) = words.values[0] >> 8 * i;
    }
  }
};

// One thread's part in a sweep.
struct Sweeper {
  Strided from;
  uint32_t rows;
  uint32_t row_bytes;
  Strided to;
  uint8_t* nonzero_rows;
  Totals mine = {};

  // A distance in the tile. `salt` is the words between times kChecksumStep, which saves checksum_term's
  // multiplication.
  struct Step {
    uint32_t rows;
    uint64_t salt;
    uint64_t from;
    uint64_t to;
  };

  struct Cursor {
    uint32_t row;
    uint64_t salt;
    std::byte* from;
    std::byte* to;
  };

  __device__ Step step_by(uint32_t down, uint32_t words) const {
    return {down, (down * pieces(row_bytes, 8) + words) * kChecksumStep, down * from.stride + 8 * words,
            down * to.stride + 8 * words};
  }

  __device__ Cursor cursor_at(uint32_t row, uint32_t word) const {
    const Step step = step_by(row, word);
    return {row, step.salt + kChecksumStep, from.data + step.from,
            to.data != nullptr ? to.data + step.to : nullptr};
  }

  // Bits outside `real` are padding.
  template <uint32_t kWords>
  __device__ void add(const uint64_t (&words)[kWords], const Cursor& here, uint64_t real = ~uint64_t{0}) {
    uint64_t ones = 0;
#pragma unroll
    for (uint32_t i = 0; i < kWords; ++i) {
      mine.checksum += mix(words[i] ^ (here.salt + i * kChecksumStep));
      mine.zeros |= ~words[i] & real;
      ones |= words[i];
    }
    mine.ones |= ones;
    if (nonzero_rows != nullptr && ones != 0) {
      __builtin_assume(__isShared(nonzero_rows));
      nonzero_rows[here.row] = 1;
    }
  }

  // Takes kCount pieces, all of whose loads are in flight before the first is used.
  template <typename Unit, uint32_t kCount>
  __device__ void take(Cursor& here, const Step& step) {
    Piece<Unit> taken[kCount];
#pragma unroll
    for (uint32_t i = 0; i < kCount; ++i, here.from += step.from) taken[i] = Piece<Unit>::read(here.from);
    if (to.data != nullptr) {
#pragma unroll
      for (uint32_t i = 0; i < kCount; ++i, here.to += step.to) taken[i].write(here.to);
    }
#pragma unroll
    for (uint32_t i = 0; i < kCount; ++i, here.row += step.rows, here.salt += step.salt)
      add(taken[i].words.values, here);
  }

  // Neighbouring threads take neighbouring pieces, and each goes on in even steps, so that none has to divide
  // to find its place: down a column of pieces, or where rows are long, and therefore few, along a row.
  template <typename Unit>
  __device__ void take_pieces() {
    constexpr uint32_t kWords = Piece<Unit>::kWords;
    const uint32_t cols = row_bytes / Piece<Unit>::kBytes;
    if (cols == 0) return;
    const bool along = cols > kThreads;
    const uint32_t across = along ? kThreads / rows : cols;
    const uint32_t down = along ? rows : lesser(kThreads / across, rows);
    const Position start{threadIdx.x / across, threadIdx.x % across};
    if (start.row >= down) return;
    uint32_t left = along ? pieces(cols - start.col, across) : pieces(rows - start.row, down);

    Cursor here = cursor_at(start.row, start.col * kWords);
    const Step step = along ? step_by(0, across * kWords) : step_by(down, 0);
    // As many as fit in eight registers, of which even the narrowest load takes one.
    constexpr uint32_t kAhead = lesser(4 / kWords, sizeof(Unit));
#pragma unroll 1
    for (; left >= kAhead; left -= kAhead) take<Unit, kAhead>(here, step);
#pragma unroll 1
    for (; left > 0; --left) take<Unit, 1>(here, step);
  }

  // Takes what is left of each row after its last whole piece.
  __device__ void take_ends(uint32_t piece_bytes) {
#pragma unroll 1
    for (uint32_t done = row_bytes & ~(piece_bytes - 1); done < row_bytes; done += 8) {
      const uint32_t bytes = lesser(row_bytes - done, 8);
#pragma unroll 1
      for (uint32_t row = threadIdx.x; row < rows; row += kThreads) {
        const Cursor here = cursor_at(row, done / 8);
        const uint64_t word = read_word(here.from, bytes);
        if (to.data != nullptr) write_word(here.to, bytes, word);
        add({word}, here, ~uint64_t{0} >> 8 * (8 - bytes));
      }
    }
  }

  __device__ void take_all() {
    const uint32_t bits = from.address_bits(rows) | to.address_bits(rows);
    take_ends(bits % kVectorBytes == 0 ? kVectorBytes : 8);
    if (bits % kVectorBytes == 0) return take_pieces<Vector<uint8_t, kVectorBytes>>();
    if (bits % 8 == 0) return take_pieces<uint64_t>();
    if (bits % 4 == 0) return take_pieces<uint32_t>();
    if (bits % 2 == 0) return take_pieces<uint16_t>();
    take_pieces<uint8_t>();
  }
};

// Reads each byte once. `to.data` and `nonzero_rows` may be null; the latter is only ever set, and like
// `totals` is in shared memory. There are barriers before and after, and `totals` holds until the next sweep.
// Out of line, to keep the kernels small.
__device__ inline __attribute__((noinline)) void sweep(Strided from, uint32_t rows, uint32_t row_bytes,
                                                       Strided to, uint8_t* nonzero_rows, Totals& totals) {
  __builtin_assume(__isShared(&totals));
  __syncthreads();
  if (threadIdx.x == 0) totals = {mix(uint64_t{rows} * row_bytes), 0, 0};
  __syncthreads();
  Sweeper sweeper{from, rows, row_bytes, to, nonzero_rows};
  sweeper.take_all();
  Totals& mine = sweeper.mine;
  // Every bit that a thread has read is a one or a zero.
  if (__any_sync(kAllLanes, (mine.ones | mine.zeros) != 0)) {
    for (uint32_t distance = 16; distance > 0; distance /= 2) {
      mine.checksum += __shfl_xor_sync(kAllLanes, mine.checksum, distance);
      mine.ones |= __shfl_xor_sync(kAllLanes, mine.ones, distance);
      mine.zeros |= __shfl_xor_sync(kAllLanes, mine.zeros, distance);
    }
    if (lane() == 0) {
      atomicAdd(&totals.checksum, mine.checksum);
      atomicOr(&totals.ones, mine.ones);
      atomicOr(&totals.zeros, mine.zeros);
    }
  }
  __syncthreads();
}

__device__ inline void copy_bytes(std::byte* from, uint32_t bytes, std::byte* to, Totals& totals) {
  sweep({from, 0}, 1, bytes, {to, 0}, nullptr, totals);
}

__device__ inline uint64_t stored_checksum(std::byte* chunk, uint32_t bytes, Totals& totals) {
  copy_bytes(chunk + 8, bytes - 8, nullptr, totals);
  return totals.checksum;
}

}  // namespace tidemill::codec::cuda

// The kernels' division by a frequency, at the states where it could be wrong, which tiles seldom reach.
#include <gtest/gtest.h>

#include "codec/emulated_cuda.h"

// After the emulation, which defines CUDA's words.
#include "codec/cuda/stream_encoder.cuh"

namespace tidemill::codec::cuda {
namespace {

TEST(KernelSymbol, StepsAsADivisionWouldAtEveryFrequency) {
  for (uint32_t frequency = 1; frequency < kSlots; ++frequency) {
    const uint32_t limit = frequency << (31 - kSlotBits);
    for (const uint32_t start : {0U, kSlots - frequency}) {
      const Starts starts{static_cast<uint16_t>(start), static_cast<uint16_t>(start + frequency)};
      const Symbol symbol = Symbol::of(starts, 0);
      ASSERT_FALSE(symbol.overflows(limit - 1)) << frequency;
      ASSERT_TRUE(symbol.overflows(limit)) << frequency;
      // The reciprocal's error grows with the state, and shows first beside a multiple of the frequency.
      for (const uint32_t state : {8 * frequency, limit - frequency - 1, limit - frequency, limit - 1})
        ASSERT_EQ(symbol.step(state), state / frequency * kSlots + state % frequency + start) << frequency;
    }
  }
}

}  // namespace
}  // namespace tidemill::codec::cuda

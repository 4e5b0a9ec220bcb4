// How a simulated call fails. The entry points turn these into error codes.
#pragma once

#include <cuda.h>

namespace gpu_sim {

// A failure that a correct program can meet, such as a lack of memory.
struct Refusal {
  CUresult code;
};

// A call that breaks CUDA's rules. It is also printed and counted, since destructors ignore error codes.
struct Misuse {
  CUresult code;
  const char* reason;
};

inline void require(bool condition, CUresult code, const char* reason) {
  if (!condition) throw Misuse{code, reason};
}

}  // namespace gpu_sim

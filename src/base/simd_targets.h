// The Highway targets, which every file that dispatches includes before Highway itself. They must agree:
// without optimisation the files share one copy of the function that indexes their dispatch tables.
#pragma once

// The codec's group of 32 states needs vectors of a size known when compiling; Arm machines use NEON.
#ifndef HWY_DISABLED_TARGETS
#define HWY_DISABLED_TARGETS (HWY_SSSE3 | HWY_SVE | HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128 | HWY_RVV)
#endif
#define HWY_WANT_AVX3_DL

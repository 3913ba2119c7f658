// Leaves out the AVX-512 kernels, for a build that is only there to be run on a CPU that lacks
// them. The table of kernels then names those for AVX2 in their place.
#include "backend/cpu/highway_config.h"

#if defined(__x86_64__)
#undef HWY_DISABLED_TARGETS
#define HWY_DISABLED_TARGETS (~(HWY_SSE2 | HWY_AVX2))
#define N_AVX3 N_AVX2
#define kVnniTiles kTiles
#endif

// Include before any Highway header: fixes the targets to those that kernel_set.cpp chooses among.
#pragma once

// Its assertions, on in debug and sanitizer builds, call into a library that is not linked.
#define HWY_IS_DEBUG_BUILD 0
#define HWY_DISABLE_PCLMUL_AES
#if defined(__x86_64__)
#if defined(PAGEDKV_ONLY_AVX512)  // The CMake option PAGEDKV_NATIVE defines one of these two.
#define HWY_COMPILE_ONLY_STATIC
#define HWY_BASELINE_TARGETS HWY_AVX3
#elif defined(PAGEDKV_ONLY_AVX2)
#define HWY_COMPILE_ONLY_STATIC
#define HWY_BASELINE_TARGETS HWY_AVX2
#else
#define HWY_COMPILE_ALL_ATTAINABLE
#endif
#define HWY_DISABLED_TARGETS (~(HWY_SSE2 | HWY_AVX2 | HWY_AVX3))
#else
#define HWY_COMPILE_ONLY_STATIC
// The kernels keep vectors in arrays, which the sizeless vectors of SVE and RVV forbid.
#define HWY_DISABLED_TARGETS (HWY_ALL_SVE | HWY_RVV)
#define HWY_BROKEN_EMU128 0
#endif

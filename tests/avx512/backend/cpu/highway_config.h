// In place of the library's: Highway compiles its AVX-512 target alone, and SIMDe turns the
// intrinsics that it calls into AVX2.
#pragma once

#include "intrinsics.h"

#define HWY_IS_DEBUG_BUILD 0
#define HWY_DISABLE_PCLMUL_AES
#define HWY_COMPILE_ONLY_STATIC
#define HWY_BASELINE_TARGETS HWY_AVX3

#include <hwy/base.h>

// Highway would otherwise let the compiler use real AVX-512 in its functions.
#undef HWY_PUSH_ATTRIBUTES
#undef HWY_POP_ATTRIBUTES
#undef HWY_HAS_ATTRIBUTE
#define HWY_PUSH_ATTRIBUTES(targets)
#define HWY_POP_ATTRIBUTES
#define HWY_HAS_ATTRIBUTE(name) 0

// For GCC alone, Highway writes some conversions in assembly.
#undef HWY_COMPILER_GCC_ACTUAL
#define HWY_COMPILER_GCC_ACTUAL 0

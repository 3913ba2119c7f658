// In place of the library's: Highway compiles its AVX-512 target alone, and SIMDe turns the
// intrinsics that it calls into AVX2.
#pragma once

#include "intrinsics.h"

#define HWY_IS_DEBUG_BUILD 0
#define HWY_DISABLE_PCLMUL_AES
#define HWY_DISABLE_ATTR
#define HWY_COMPILE_ONLY_STATIC
#define HWY_BASELINE_TARGETS HWY_AVX3

#include <hwy/base.h>

// For GCC alone, Highway writes some conversions in assembly.
#undef HWY_COMPILER_GCC_ACTUAL
#define HWY_COMPILER_GCC_ACTUAL 0

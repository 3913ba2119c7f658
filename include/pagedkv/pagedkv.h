// The whole C++ interface. Names in `pagedkv::detail` are no part of it.
#pragma once

#if __cplusplus <= 201703L && !defined(_MSC_VER)
#error "pagedkv needs C++20: add -std=c++20. For older C++, there is <pagedkv/pagedkv_c.h>."
#else
#include "pagedkv/build_info.h"
#include "pagedkv/cache.h"
#include "pagedkv/device.h"
#include "pagedkv/error.h"
#include "pagedkv/executor.h"
#include "pagedkv/layer.h"
#include "pagedkv/merge.h"
#include "pagedkv/ops.h"
#include "pagedkv/paged_attention.h"
#include "pagedkv/prefetch.h"
#include "pagedkv/record.h"
#include "pagedkv/sequence.h"
#include "pagedkv/step.h"
#include "pagedkv/store.h"
#include "pagedkv/tensor.h"
#endif

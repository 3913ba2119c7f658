#pragma once

#include "pagedkv/cache.h"
#include "pagedkv/pagedkv_c.h"

namespace pagedkv::c {

Layer to_layer(const pagedkv_layer& layer);

/// Fills in the defaults. The values are for `Cache` to check.
CacheOptions to_cache_options(const pagedkv_cache_options* options);

}  // namespace pagedkv::c

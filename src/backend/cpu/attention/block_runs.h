// Finds the runs of memory that hold a block of keys and values, for a `Lookahead`.
#pragma once

#include "backend/cpu/attention/key_blocks.h"
#include "backend/cpu/attention/lookahead.h"
#include "backend/kv_view.h"

namespace pagedkv::cpu {

/// Adds the keys and the values of `block`, in any layout, for the first head of `kv`.
void look_ahead_to_head(const KvView& kv, const KeyBlock& block, Lookahead& lookahead);

/// Adds the keys of `block`, which are plain rows, for all the heads of `kv`. Values that lie among
/// them come along.
void look_ahead_to_keys(const KvView& kv, const KeyBlock& block, Lookahead& lookahead);
/// Adds the values, unless they come with the keys.
void look_ahead_to_values(const KvView& kv, const KeyBlock& block, Lookahead& lookahead);

}  // namespace pagedkv::cpu

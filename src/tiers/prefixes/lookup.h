#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include "pages/sequence_pages.h"
#include "tiers/prefixes/store_set.h"
#include "tiers/transfer.h"

namespace pagedkv {

/// Replaces `hit` with the longest prefix of `prompt`, of at most `longest` tokens, that the stores
/// and the free memory allow, if that is longer. Call it outside the cache's lock.
void look_up(const TransferContext& context, StoreSet& stores, const std::string& scope,
             std::span<const Token> prompt, int64_t longest, std::optional<SequencePages>& hit);

}  // namespace pagedkv

#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>

#include "pages/pending_load.h"
#include "pages/sequence_pages.h"
#include "tiers/prefixes/store_set.h"
#include "tiers/prefixes/stored_parts.h"
#include "tiers/transfer.h"

namespace pagedkv {

struct LookupRequest {
  const std::string& scope;
  std::span<const Token> prompt;
  int64_t longest = 0;
  /// Whether that many pages of each kind could be reserved. It is called under the lock.
  std::function<bool(std::span<const int64_t>)> fits;
  StoredParts::StoreCaller call_store;
};

/// Replaces `hit` with the longest prefix of the prompt, of at most `longest` tokens, that the
/// stores and the free memory allow, if that is longer. Call it outside the cache's lock.
///
/// `load` holds the new pages meanwhile, and the caller must empty it under the lock afterwards.
/// Neither it nor `hit` is used during `call_store`, nor after that throws.
void look_up(const TransferContext& context, StoreSet& stores, const LookupRequest& request,
             std::optional<SequencePages>& hit, std::optional<PendingLoad>& load);

}  // namespace pagedkv

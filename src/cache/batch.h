// Checks what the caller says about a step's sequences, and restates it for src/pages.
#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "cache/impl.h"
#include "pagedkv/cache.h"
#include "pages/transaction.h"

namespace pagedkv::detail {

/// It leaves out the token ids. Needs the cache's lock. Errors: InvalidArgument.
std::vector<PendingAppend> resolve_batch(std::string_view call, CacheImpl& cache,
                                         std::span<const Append> batch, const StepOptions& options);

/// A quick upper bound on the pages of each kind that a batch of chains needs. It is empty for any
/// other batch. Needs the cache's lock. Errors: InvalidArgument.
std::vector<int64_t> most_pages(std::string_view call, CacheImpl& cache,
                                std::span<const Append> batch, const StepOptions& options);

/// What stays of each sequence of an open step. It points into `accept`.
/// Errors: InvalidArgument, CannotRewind.
std::vector<Accepted> resolve_accept(const StepImpl& step, std::span<const PendingAppend> batch,
                                     std::span<const Accept> accept);

}  // namespace pagedkv::detail

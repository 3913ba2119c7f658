// Turns a reserved batch into plans. It only reads what an open step keeps fixed, so it needs no
// lock.
#pragma once

#include <cstddef>
#include <span>

#include "model/model.h"
#include "pagedkv/step.h"
#include "pages/transaction.h"
#include "plan/plan.h"

namespace pagedkv {

WritePlan plan_writes(const Model& model, std::span<const PendingAppend> batch);

/// With `causal`, the batch's bidirectional ranges do not count.
AttentionPlan plan_attention(const Model& model, size_t group, std::span<const PendingAppend> batch,
                             const WritePlan& writes, bool causal);

/// For a model with one group, and a batch with no hidden tokens and no trees.
PageTable plan_page_table(const Model& model, const Transaction& transaction,
                          const WritePlan& writes);

}  // namespace pagedkv

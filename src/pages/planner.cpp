#include "pages/planner.h"

#include <cstdint>
#include <functional>
#include <stdexcept>
#include <utility>
#include <vector>

#include "base/check.h"
#include "plan/builder.h"

namespace pagedkv {
namespace {

/// Adds the slot of each new token, page by page, which needs no division for each token.
void add_slots(const PendingAppend& append, size_t group, int64_t page_size,
               std::vector<Slot>& slots) {
  int64_t index = append.sequence->length % page_size;
  int64_t left = append.count;
  for (const PageRef& page : append.pages[group]) {
    for (; index < page_size && left > 0; ++index, --left) {
      slots.push_back({page->address(), index});
    }
    index = 0;
  }
}

}  // namespace

WritePlan plan_writes(const Model& model, std::span<const PendingAppend> batch) {
  WritePlan plan;
  plan.slots.resize(model.groups.size());
  for (const PendingAppend& append : batch) {
    if (!model.states.empty()) {
      const std::vector<Snapshot>& before = append.sequence->snapshots;
      plan.states_before.push_back(before.empty() ? kInitialStates : before.back().page->address());
      for (const PageRef& snapshot : append.snapshots)
        plan.states_after.push_back(snapshot->address());
    }
    const size_t first = plan.positions.size();
    for (int64_t token = 0; token < append.count; ++token) {
      const int64_t parent = append.parents.empty() ? token - 1 : append.parents[token];
      plan.positions.push_back(parent < 0 ? append.sequence->length
                                          : plan.positions[first + parent] + 1);
    }
    for (size_t group = 0; group < model.groups.size(); ++group) {
      add_slots(append, group, model.page_size, plan.slots[group]);
    }
  }
  return plan;
}

AttentionPlan plan_attention(const Model& model, size_t group, std::span<const PendingAppend> batch,
                             const WritePlan& writes, bool causal) {
  PlanBuilder builder(model.page_size, model.groups[group].window);
  builder.reserve(batch.size(), writes.positions.size());
  std::span<const int64_t> positions = writes.positions;
  for (const PendingAppend& append : batch) {
    const auto page_at = [&](int64_t index) {
      return append.page(group, index, model.page_size)->address();
    };
    builder.add({.length = append.sequence->length + append.count,
                 .positions = positions.first(append.count),
                 .page_at = std::ref(page_at),
                 .parents = append.parents,
                 .visibility = &append.sequence->visibility,
                 .bidirectional = causal ? std::span<const Range>() : append.bidirectional});
    positions = positions.subspan(append.count);
  }
  return std::move(builder).finish();
}

PageTable plan_page_table(const Model& model, const Transaction& transaction,
                          const WritePlan& writes) {
  const int64_t page_size = model.page_size;
  const int64_t page_bytes = model.groups[0].page_bytes;
  const auto id = [page_bytes](int64_t address) { return address / page_bytes; };
  PageTable table;
  for (const PageCopy& copy : transaction.copies()) {
    table.copies.push_back({id(copy.from), id(copy.to)});
  }
  for (const Slot& slot : writes.slots[0]) {
    table.slots.push_back(id(slot.page) * page_size + slot.index);
  }
  table.indptr.push_back(0);
  for (const PendingAppend& append : transaction.batch()) {
    const int64_t first = model.groups[0].window.first_key(append.sequence->length);
    const int64_t last = append.sequence->length + append.count - 1;
    // The pages before that of the first new token are in the sequence's table.
    const GroupTable& earlier = append.sequence->tables[0];
    const Range pages{first / page_size, append.sequence->length / page_size};
    const std::span entries(earlier.from(pages.start), earlier.from(pages.stop));
    if (std::ssize(entries) != pages.stop - pages.start) {
      fail<std::logic_error>("page_table: a page in view is missing, which is a bug in pagedkv");
    }
    const size_t start = table.indices.size();
    table.indices.resize(start + entries.size() + append.pages[0].size());
    int32_t* next = &table.indices[start];
    for (const auto& entry : entries) *next++ = static_cast<int32_t>(id(entry.page->address()));
    for (const PageRef& page : append.pages[0]) *next++ = static_cast<int32_t>(id(page->address()));
    require(std::in_range<int32_t>(table.indices.size()),
            "page_table: the batch sees more pages than 32 bits can count; split it");
    table.indptr.push_back(static_cast<int32_t>(table.indices.size()));
    table.last_page_len.push_back(static_cast<int32_t>(last % page_size + 1));
  }
  return table;
}

}  // namespace pagedkv

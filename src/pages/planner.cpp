#include "pages/planner.h"

#include <cstdint>
#include <functional>
#include <utility>
#include <vector>

#include "base/check.h"
#include "plan/builder.h"

namespace pagedkv {

WritePlan plan_writes(const Model& model, std::span<const Growth> batch) {
  WritePlan plan;
  plan.slots.resize(model.groups.size());
  for (const Growth& growth : batch) {
    if (!model.states.empty()) {
      const std::vector<Snapshot>& before = growth.history->snapshots;
      plan.states_before.push_back(before.empty() ? kInitialStates : before.back().page->address);
      for (const Page* snapshot : growth.snapshots) plan.states_after.push_back(snapshot->address);
    }
    const size_t first = plan.positions.size();
    for (int64_t token = 0; token < growth.count; ++token) {
      const int64_t parent = growth.parents.empty() ? token - 1 : growth.parents[token];
      plan.positions.push_back(parent < 0 ? growth.history->length
                                          : plan.positions[first + parent] + 1);
      for (size_t group = 0; group < model.groups.size(); ++group) {
        plan.slots[group].push_back(growth.slot(group, token, model.page_size));
      }
    }
  }
  return plan;
}

AttentionPlan plan_attention(const Model& model, size_t group, std::span<const Growth> batch,
                             const WritePlan& writes) {
  PlanBuilder builder(model.page_size, model.groups[group].window);
  builder.reserve(batch.size(), writes.positions.size());
  std::span<const int64_t> positions = writes.positions;
  for (const Growth& growth : batch) {
    const auto page_at = [&](int64_t index) {
      return growth.page(group, index, model.page_size)->address;
    };
    builder.add({.length = growth.history->length + growth.count,
                 .positions = positions.first(growth.count),
                 .page_at = std::ref(page_at),
                 .parents = growth.parents,
                 .visibility = &growth.history->visibility});
    positions = positions.subspan(growth.count);
  }
  return std::move(builder).finish();
}

PageTable plan_page_table(const Model& model, const Transaction& transaction,
                          const WritePlan& writes) {
  const int64_t page_size = model.page_size;
  const auto id = [&](int64_t address) { return address / model.groups[0].page_bytes; };
  PageTable table;
  for (const PageCopy& copy : transaction.copies()) {
    table.copies.push_back({id(copy.from), id(copy.to)});
  }
  for (const Slot& slot : writes.slots[0]) {
    table.slots.push_back(id(slot.page) * page_size + slot.index);
  }
  table.indptr.push_back(0);
  for (const Growth& growth : transaction.batch()) {
    const int64_t first = Visibility::first_sink(growth.history->length, model.groups[0].window);
    const int64_t last = growth.history->length + growth.count - 1;
    for (int64_t index = first / page_size; index <= last / page_size; ++index) {
      table.indices.push_back(static_cast<int32_t>(id(growth.page(0, index, page_size)->address)));
    }
    require(std::in_range<int32_t>(table.indices.size()),
            "page_table: the batch sees more pages than 32 bits can count; split it");
    table.indptr.push_back(static_cast<int32_t>(table.indices.size()));
    table.last_page_len.push_back(static_cast<int32_t>(last % page_size + 1));
  }
  return table;
}

}  // namespace pagedkv

// `cpu::attend` and `PlanBuilder`, as an operator on the caller's memory would use them.
#include <numeric>
#include <vector>

#include "backend/cpu/attention/attend.h"
#include "kernels/kernels.h"
#include "kernels/own_memory.h"
#include "platform/thread_pool.h"

namespace pagedkv::test {
namespace {

class CpuBatch : public OwnBatch {
 public:
  using OwnBatch::OwnBatch;

 private:
  void attend(const KvView& kv, const AttentionPlan& plan, const AttendArguments& with) override {
    cpu::attend(kv, nullptr, plan, with, workspace_);
  }

  std::shared_ptr<Executor> executor_ = make_thread_pool(2);
  cpu::Workspace workspace_{cpu::choose_kernel_set(), *executor_};
};

TEST_P(Kernels, AttendOverAnyStrides) {
  for (const ViewCase& given : kViewCases) {
    SCOPED_TRACE(given.name);
    CpuBatch batch(given, mixed_requests());
    batch.check(DType::kFloat32, 4, {.scale = 0.2F});
    batch.check(DType::kFloat16, 2, {.scale = 0.3F, .softcap = 2});
  }
}

TEST_P(Kernels, ABatchWithNoKeysAtAllGivesZeros) {
  CpuBatch(kViewCases[0], {{{}, 0, 3}}).check(DType::kFloat32, 2, {});
}

/// The keys that the passes of `plan` read, however many tokens each has.
int64_t keys_read(const AttentionPlan& plan) {
  int64_t keys = 0;
  for (const Pass& pass : plan.passes) {
    for (size_t i = 0; i < pass.span_count; ++i) keys += plan.spans[pass.first_span + i].count;
  }
  return keys;
}

TEST(PlanBuilder, ReadsLeadingPagesOnceHoweverTheirListsEnd) {
  const Request whole{{9, 2, 7, 0, 5, 6}, 96, 1};
  const Request front{{9, 2, 7, 0}, 64, 1};
  const Request branch{{9, 2, 7, 0, 1}, 70, 1};
  const Request other{{3, 2, 7, 0}, 64, 1};
  EXPECT_EQ(keys_read(plan_for(std::vector{whole, whole})), 96);
  EXPECT_EQ(keys_read(plan_for(std::vector{whole, front, branch})), 64 + 32 + 6);
  EXPECT_EQ(keys_read(plan_for(std::vector{front, other})), 64 + 64);
}

TEST(PlanBuilder, KeepsOnePageApartAtTwoPositions) {
  // Under a window both requests see pages 1 to 4 alone, but one has them a page later.
  PlanBuilder builder(16, {.size = 64});
  for (const int64_t skipped : {1, 2}) {
    const int64_t position = (skipped + 4) * 16 - 1;
    builder.add({.length = position + 1,
                 .positions = {&position, 1},
                 .page_at = [&](int64_t index) { return index - skipped + 1; }});
  }
  EXPECT_EQ(keys_read(std::move(builder).finish()), 64 + 64);
}

}  // namespace
}  // namespace pagedkv::test

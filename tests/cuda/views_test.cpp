// A `cuda::Workspace` over memory that the test owns, with no model, pool or cache.
#include <numeric>
#include <vector>

#include "backend/cuda/attention/workspace.h"
#include "cuda/gpu_case.h"
#include "kernels/own_memory.h"

namespace pagedkv::test {
namespace {

/// A batch with a workspace of its own.
class GpuBatch : public OwnBatch {
 public:
  using OwnBatch::OwnBatch;

 private:
  void attend(const KvView& kv, const AttentionPlan& plan, const AttendArguments& with) override {
    workspace_.attend({{kv, {}}, with.q.shape[1], 1, cuda::Chip(0)}, plan, with);
  }

  cuda::UploadPool pool_;
  cuda::PartMemory parts_;
  cuda::Workspace workspace_{pool_, parts_, nullptr};
};

constexpr ScoreTransform kScaled{.scale = 0.2F};

class Views : public testing::TestWithParam<ViewCase> {};

TEST_P(Views, GiveTheDefinitionOnBothKernels) {
  GpuBatch batch(GetParam(), mixed_requests());
  const int64_t before = emulator::tensor_products();
  batch.check(DType::kFloat32, 4, kScaled);
  EXPECT_EQ(emulator::tensor_products(), before);
  batch.check(DType::kFloat16, 4, kScaled);
  EXPECT_EQ(emulator::tensor_products() > before, GetParam().aligned);
}

INSTANTIATE_TEST_SUITE_P(Of, Views, testing::ValuesIn(kViewCases),
                         testing::PrintToStringParamName());

constexpr ViewCase kDense{"Dense", {}, kHeadsFirst};

TEST(View, WithNoKeysAtAllGivesZeros) {
  GpuBatch batch(kDense, {{{}, 0, 3}});
  batch.check(DType::kFloat32, 2, kScaled);
  batch.check(DType::kFloat16, 2, kScaled);
}

TEST(View, UploadsOnlyForAShapeThatTheWorkspaceHasNotSeen) {
  Request split{std::vector<int64_t>(40), 630, 1};  // Long enough to have partial results.
  std::iota(split.pages.rbegin(), split.pages.rend(), 3);
  GpuBatch batch(kDense, {split});
  const auto uploads_for = [&](int64_t heads) {
    const int64_t before = emulator::counters().uploads;
    batch.check(DType::kFloat16, heads, {.scale = 0.3F, .softcap = 2});
    return emulator::counters().uploads - before;
  };
  constexpr int64_t kTensors = 3;  // Those of `check`.
  EXPECT_EQ(uploads_for(2), kTensors + 1);
  EXPECT_EQ(uploads_for(2), kTensors);
  EXPECT_EQ(uploads_for(6), kTensors + 1);
  EXPECT_EQ(uploads_for(2), kTensors);
}

}  // namespace
}  // namespace pagedkv::test

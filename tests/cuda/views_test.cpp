// `cuda::attend` over memory that the test owns, with no model, pool or cache.
#include <cmath>
#include <limits>
#include <numeric>
#include <ostream>
#include <utility>
#include <vector>

#include "backend/cuda/attention/attend.h"
#include "cuda/gpu_case.h"
#include "plan/builder.h"
#include "support/tensor.h"

namespace pagedkv::test {
namespace {

constexpr int64_t kPages = 48;
constexpr int64_t kPageSize = 16;
constexpr int64_t kKvHeads = 2;
constexpr int64_t kKeyDim = 32;
constexpr int64_t kValueDim = 24;

/// How the rows of one plane lie in memory. The numbers are bytes.
struct Arrangement {
  bool heads_first = false;  // [page][head][slot][dim] in place of [page][slot][head][dim].
  int64_t start = 0;         // Before the first page.
  int64_t page_gap = 0;
  int64_t head_gap = 0;
  int64_t slot_gap = 0;
};

struct ViewCase {
  const char* name;
  Arrangement keys;
  Arrangement values;
  bool aligned = true;  // Whether 16-bit calls can use the tensor cores.
};

std::ostream& operator<<(std::ostream& out, const ViewCase& given) { return out << given.name; }

struct Request {
  std::vector<int64_t> pages;
  int64_t length = 0;
  int64_t queries = 0;  // Its last tokens. Those beyond `length` see no key.
};

/// Random float16 rows on the GPU in the slots that `requests` use, and NaN in all other bytes.
class OwnPlane {
 public:
  OwnPlane(const Arrangement& order, int64_t dim, std::span<const Request> requests, Random& random)
      : view_{{.format = Format::kFloat16, .dim = dim}} {
    if (order.heads_first) {
      view_.slot_stride = 2 * dim + order.slot_gap;
      view_.head_stride = kPageSize * view_.slot_stride + order.head_gap;
      view_.page_stride = kKvHeads * view_.head_stride + order.page_gap;
    } else {
      view_.head_stride = 2 * dim + order.head_gap;
      view_.slot_stride = kKvHeads * view_.head_stride + order.slot_gap;
      view_.page_stride = kPageSize * view_.slot_stride + order.page_gap;
    }
    start_ = order.start;
    bytes_.assign(start_ + kPages * view_.page_stride, std::byte{0xFF});
    for (const Request& request : requests) {
      for (int64_t position = 0; position < request.length; ++position) {
        for (int64_t head = 0; head < kKvHeads; ++head) {
          std::byte* row = &bytes_[offset(request, position, head)];
          for (const double x : random.values(dim)) {
            encode(DType::kFloat16, x, row);
            row += 2;
          }
        }
      }
    }
    on_gpu_ = upload(bytes_);
    view_.data = on_gpu_.get() + start_;
  }

  [[nodiscard]] const PlaneView& view() const { return view_; }

  [[nodiscard]] double at(const Request& request, int64_t position, int64_t head, int64_t i) const {
    return decode(DType::kFloat16, &bytes_[offset(request, position, head) + 2 * i]);
  }

 private:
  [[nodiscard]] int64_t offset(const Request& request, int64_t position, int64_t head) const {
    return start_ + request.pages[position / kPageSize] * view_.page_stride +
           head * view_.head_stride + position % kPageSize * view_.slot_stride;
  }

  PlaneView view_;
  int64_t start_ = 0;
  std::vector<std::byte> bytes_;
  std::shared_ptr<std::byte> on_gpu_;
};

AttentionPlan plan_for(std::span<const Request> requests) {
  PlanBuilder builder(kPageSize);
  for (const Request& request : requests) {
    std::vector<int64_t> positions(request.queries);
    std::iota(positions.begin(), positions.end(), request.length - request.queries);
    builder.add({.length = request.length, .positions = positions, .page_at = [&](int64_t index) {
                   return request.pages.at(index);
                 }});
  }
  return std::move(builder).finish();
}

/// Some requests, their keys and values, and a workspace for them.
class OwnBatch {
 public:
  OwnBatch(const ViewCase& given, std::vector<Request> requests)
      : requests_(std::move(requests)),
        keys_(given.keys, kKeyDim, requests_, random_),
        values_(given.values, kValueDim, requests_, random_),
        plan_(plan_for(requests_)) {}

  /// Attends with random queries, and compares every output with the definition in float64.
  void check(DType dtype, int64_t heads, ScoreTransform score) {
    const int64_t tokens = std::ssize(plan_.queries);
    Tensor q({tokens, heads, kKeyDim}, random_.values(tokens * heads * kKeyDim, 3), dtype);
    Tensor out({tokens, heads, kValueDim}, {}, dtype);
    Tensor lse({tokens, heads});
    cuda::attend({kKvHeads, keys_.view(), values_.view()}, {}, plan_,
                 {.q = q.view(), .out = out.view(), .score = score, .lse = lse.view()}, workspace_);

    const Values queries = q.values();
    const Values outs = out.values();
    const Values lses = lse.values();
    const Tolerance tolerance{dtype == DType::kFloat32 ? 1e-5 : 2 * spacing(dtype)};
    int64_t row = 0;
    for (const Request& request : requests_) {
      for (int64_t keys = request.length - request.queries + 1; keys <= request.length; ++keys) {
        for (int64_t head = 0; head < heads; ++head, ++row) {
          const auto actual = std::span(outs).subspan(row * kValueDim, kValueDim);
          if (keys <= 0) {
            ASSERT_TRUE(agree(actual, Values(kValueDim))) << "row " << row;
            ASSERT_EQ(lses[row], -std::numeric_limits<double>::infinity()) << "row " << row;
            continue;
          }
          const auto [expected, expected_lse] =
              reference(request, keys, head / (heads / kKvHeads), &queries[row * kKeyDim], score);
          ASSERT_TRUE(agree(actual, expected, tolerance)) << "row " << row;
          ASSERT_NEAR(lses[row], expected_lse, 1e-5) << "row " << row;
        }
      }
    }
  }

 private:
  /// The output and the log-sum-exp of one query over the first `keys` keys of `request`.
  [[nodiscard]] std::pair<Values, double> reference(const Request& request, int64_t keys,
                                                    int64_t kv_head, const double* query,
                                                    ScoreTransform transform) const {
    Values sums(kValueDim);
    double total = 0;
    for (int64_t key = 0; key < keys; ++key) {
      double score = 0;
      for (int64_t i = 0; i < kKeyDim; ++i) score += query[i] * keys_.at(request, key, kv_head, i);
      score *= transform.scale;
      if (transform.softcap > 0) score = transform.softcap * std::tanh(score / transform.softcap);
      const double weight = std::exp(score);
      total += weight;
      for (int64_t i = 0; i < kValueDim; ++i)
        sums[i] += weight * values_.at(request, key, kv_head, i);
    }
    for (double& sum : sums) sum /= total;
    return {sums, std::log(total)};
  }

  Random random_{1};
  std::vector<Request> requests_;
  OwnPlane keys_;
  OwnPlane values_;
  AttentionPlan plan_;
  cuda::UploadPool pool_;
  cuda::Workspace workspace_{pool_, 0, nullptr};
};

constexpr ScoreTransform kScaled{.scale = 0.2F};

class Views : public testing::TestWithParam<ViewCase> {};

TEST_P(Views, GiveTheDefinitionOnBothKernels) {
  const Request twin{{9, 2, 7, 0, 5}, 70, 1};
  OwnBatch batch(GetParam(), {twin,
                              twin,
                              {{11, 3, 8}, 37, 12},  // A prefill, which takes the wide tiling.
                              {{47}, 2, 4},          // Two of the queries of its job see no key.
                              {{}, 0, 1}});          // No job holds this query.
  const int64_t before = emulator::tensor_products();
  batch.check(DType::kFloat32, 4, kScaled);
  EXPECT_EQ(emulator::tensor_products(), before);
  batch.check(DType::kFloat16, 4, kScaled);
  EXPECT_EQ(emulator::tensor_products() > before, GetParam().aligned);
}

constexpr Arrangement kHeadsFirst{.heads_first = true};

INSTANTIATE_TEST_SUITE_P(
    Of, Views,
    testing::Values(ViewCase{"SlotsFirst", {}, {}},
                    ViewCase{"HeadsFirst", kHeadsFirst, kHeadsFirst},
                    ViewCase{"PaddedAndMixed", {false, 16, 48, 32, 16}, {true, 32, 16, 64, 48}},
                    ViewCase{"MisalignedStart", {.start = 2}, {}, false},
                    ViewCase{"MisalignedPages", {}, {.page_gap = 8}, false},
                    ViewCase{"MisalignedHeads", {.heads_first = true, .head_gap = 8}, {}, false},
                    ViewCase{"MisalignedSlots", {}, {.slot_gap = 2}, false}),
    testing::PrintToStringParamName());

constexpr ViewCase kDense{"Dense", {}, kHeadsFirst};

TEST(View, WithNoKeysAtAllGivesZeros) {
  OwnBatch batch(kDense, {{{}, 0, 3}});
  batch.check(DType::kFloat32, 2, kScaled);
  batch.check(DType::kFloat16, 2, kScaled);
}

TEST(View, UploadsOnlyForAShapeThatTheWorkspaceHasNotSeen) {
  Request split{std::vector<int64_t>(40), 630, 1};  // Long enough to have partial results.
  std::iota(split.pages.rbegin(), split.pages.rend(), 3);
  OwnBatch batch(kDense, {split});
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

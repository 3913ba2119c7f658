// Attention over memory that a test owns, with no model, pool or cache, on any device.
#pragma once

#include <array>
#include <cmath>
#include <limits>
#include <numeric>
#include <ostream>
#include <utility>
#include <vector>

#include "backend/kv_view.h"
#include "plan/builder.h"
#include "support/device.h"
#include "support/tensor.h"

namespace pagedkv::test {

inline constexpr int64_t kOwnPages = 48;
inline constexpr int64_t kOwnPageSize = 16;
inline constexpr int64_t kOwnKvHeads = 2;
inline constexpr int64_t kOwnKeyDim = 32;
inline constexpr int64_t kOwnValueDim = 24;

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

inline std::ostream& operator<<(std::ostream& out, const ViewCase& given) {
  return out << given.name;
}

struct Request {
  std::vector<int64_t> pages;
  int64_t length = 0;
  int64_t queries = 0;   // Its last tokens. Those beyond `length` see no key.
  bool two_way = false;  // Each query sees all `length` keys, whatever its own position.
};

/// Random float16 rows on the test device in the slots that `requests` use, and NaN in all other
/// bytes.
class OwnPlane {
 public:
  OwnPlane(const Arrangement& order, int64_t dim, std::span<const Request> requests, Random& random)
      : view_{{.format = Format::kFloat16, .dim = dim}} {
    if (order.heads_first) {
      view_.slot_stride = 2 * dim + order.slot_gap;
      view_.head_stride = kOwnPageSize * view_.slot_stride + order.head_gap;
      view_.page_stride = kOwnKvHeads * view_.head_stride + order.page_gap;
    } else {
      view_.head_stride = 2 * dim + order.head_gap;
      view_.slot_stride = kOwnKvHeads * view_.head_stride + order.slot_gap;
      view_.page_stride = kOwnPageSize * view_.slot_stride + order.page_gap;
    }
    start_ = order.start;
    bytes_.assign(start_ + kOwnPages * view_.page_stride, std::byte{0xFF});
    for (const Request& request : requests) {
      for (int64_t position = 0; position < request.length; ++position) {
        for (int64_t head = 0; head < kOwnKvHeads; ++head) {
          std::byte* row = &bytes_[offset(request, position, head)];
          for (const double x : random.values(dim)) {
            encode(DType::kFloat16, x, row);
            row += 2;
          }
        }
      }
    }
    on_gpu_ = upload(bytes_);
    view_.data = (on_cpu() ? bytes_.data() : on_gpu_.get()) + start_;
  }

  [[nodiscard]] const PlaneView& view() const { return view_; }

  [[nodiscard]] double at(const Request& request, int64_t position, int64_t head, int64_t i) const {
    return decode(DType::kFloat16, &bytes_[offset(request, position, head) + 2 * i]);
  }

 private:
  [[nodiscard]] int64_t offset(const Request& request, int64_t position, int64_t head) const {
    return start_ + request.pages[position / kOwnPageSize] * view_.page_stride +
           head * view_.head_stride + position % kOwnPageSize * view_.slot_stride;
  }

  PlaneView view_;
  int64_t start_ = 0;
  std::vector<std::byte> bytes_;
  std::shared_ptr<std::byte> on_gpu_;
};

inline AttentionPlan plan_for(std::span<const Request> requests) {
  PlanBuilder builder(kOwnPageSize);
  for (const Request& request : requests) {
    std::vector<int64_t> positions(request.queries);
    std::iota(positions.begin(), positions.end(), request.length - request.queries);
    builder.add({.length = request.length, .positions = positions, .page_at = [&](int64_t index) {
                   return request.pages.at(index);
                 }});
  }
  AttentionPlan plan = std::move(builder).finish();
  auto query = plan.queries.begin();
  for (const Request& request : requests) {
    for (int64_t i = 0; i < request.queries; ++i, ++query) {
      if (request.two_way) query->last_visible = request.length - 1;
    }
  }
  return plan;
}

/// Some requests, with their keys and values. A subclass calls its device's `attend`.
class OwnBatch {
 public:
  OwnBatch(const ViewCase& given, std::vector<Request> requests)
      : requests_(std::move(requests)),
        keys_(given.keys, kOwnKeyDim, requests_, random_),
        values_(given.values, kOwnValueDim, requests_, random_),
        plan_(plan_for(requests_)) {}
  virtual ~OwnBatch() = default;

  /// Attends with random queries, and compares every output with the definition in float64.
  void check(DType dtype, int64_t heads, ScoreTransform score) {
    const int64_t tokens = std::ssize(plan_.queries);
    Tensor q({tokens, heads, kOwnKeyDim}, random_.values(tokens * heads * kOwnKeyDim, 3), dtype);
    Tensor out({tokens, heads, kOwnValueDim}, {}, dtype);
    Tensor lse({tokens, heads});
    attend({kOwnKvHeads, keys_.view(), values_.view()}, plan_,
           {.q = q.view(), .out = out.view(), .score = score, .lse = lse.view()});

    const Values queries = q.values();
    const Values outs = out.values();
    const Values lses = lse.values();
    const Tolerance tolerance{dtype == DType::kFloat32 ? 1e-5 : 2 * spacing(dtype)};
    int64_t row = 0;
    for (const Request& request : requests_) {
      for (int64_t keys = request.length - request.queries + 1; keys <= request.length; ++keys) {
        for (int64_t head = 0; head < heads; ++head, ++row) {
          const auto actual = std::span(outs).subspan(row * kOwnValueDim, kOwnValueDim);
          if (keys <= 0) {
            ASSERT_TRUE(agree(actual, Values(kOwnValueDim))) << "row " << row;
            ASSERT_EQ(lses[row], -std::numeric_limits<double>::infinity()) << "row " << row;
            continue;
          }
          const auto [expected, expected_lse] =
              reference(request, request.two_way ? request.length : keys,
                        head / (heads / kOwnKvHeads), &queries[row * kOwnKeyDim], score);
          ASSERT_TRUE(agree(actual, expected, tolerance)) << "row " << row;
          ASSERT_NEAR(lses[row], expected_lse, 1e-5) << "row " << row;
        }
      }
    }
  }

 private:
  virtual void attend(const KvView& kv, const AttentionPlan& plan, const AttendArguments& with) = 0;

  /// The output and the log-sum-exp of one query over the first `keys` keys of `request`.
  [[nodiscard]] std::pair<Values, double> reference(const Request& request, int64_t keys,
                                                    int64_t kv_head, const double* query,
                                                    ScoreTransform transform) const {
    Values sums(kOwnValueDim);
    double total = 0;
    for (int64_t key = 0; key < keys; ++key) {
      double score = 0;
      for (int64_t i = 0; i < kOwnKeyDim; ++i)
        score += query[i] * keys_.at(request, key, kv_head, i);
      score *= transform.scale;
      if (transform.softcap > 0) score = transform.softcap * std::tanh(score / transform.softcap);
      const double weight = std::exp(score);
      total += weight;
      for (int64_t i = 0; i < kOwnValueDim; ++i)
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
};

inline constexpr Arrangement kHeadsFirst{.heads_first = true};

inline constexpr std::array kViewCases = {
    ViewCase{"SlotsFirst", {}, {}},
    ViewCase{"HeadsFirst", kHeadsFirst, kHeadsFirst},
    ViewCase{"PaddedAndMixed", {false, 16, 48, 32, 16}, {true, 32, 16, 64, 48}},
    ViewCase{"MisalignedStart", {.start = 2}, {}, false},
    ViewCase{"MisalignedPages", {}, {.page_gap = 8}, false},
    ViewCase{"MisalignedHeads", {.heads_first = true, .head_gap = 8}, {}, false},
    ViewCase{"MisalignedSlots", {}, {.slot_gap = 2}, false},
};

inline std::vector<Request> mixed_requests() {
  const Request twin{{9, 2, 7, 0, 5}, 70, 1};
  return {twin,
          twin,
          {{11, 3, 8}, 37, 12},  // A prefill.
          {{20, 14, 13}, 40, 19, true},
          {{47}, 2, 4},  // Two of the queries of its job see no key.
          {{}, 0, 1}};   // No job holds this query.
}

}  // namespace pagedkv::test

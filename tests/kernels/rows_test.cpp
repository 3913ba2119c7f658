// `cpu::attend` over the layouts, formats and shapes that engines use, against float64.
#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <numeric>
#include <optional>
#include <utility>
#include <vector>

#include "backend/cpu/attention/attend.h"
#include "kernels/engine_cache.h"
#include "kernels/kernels.h"
#include "plan/builder.h"
#include "platform/thread_pool.h"
#include "support/tensor.h"

namespace pagedkv::test {
namespace {

constexpr std::array kFloatFormats = {Format::kFloat32, Format::kFloat16, Format::kBFloat16,
                                      Format::kFloat8E4M3, Format::kFloat8E5M2};

struct Ask {
  int64_t length = 0;
  int64_t queries = 1;             // Its last tokens. Those beyond `length` see no key.
  bool two_way = false;            // Each query sees all the keys.
  std::vector<int64_t> parents{};  // If the queries are a tree.
  int64_t nan_value = -1;          // The token, if any, that has a NaN in its values.
};

struct Problem {
  Format format = Format::kFloat16;
  std::optional<Format> value_format{};
  Order key_order = Order::kSlotsFirst;
  Order value_order = Order::kSlotsFirst;
  int64_t page_size = 16;
  int64_t kv_heads = 2;
  int64_t group = 2;
  int64_t key_dim = 32;
  int64_t value_dim = 32;
  bool value_in_key = false;  // A value is the front of its key.
  bool latent = false;        // And the view says so.
  int64_t window = kEndless;
  float softcap = 0;
  std::optional<DType> slopes{};
  // Decodes, a draft, a prefill, and queries that see nothing, with and without a pass.
  std::vector<Ask> asks = {{141}, {1}, {39, 3}, {45, 21}, {2, 4}, {0}};
};

/// A request's pages, and its keys and values as [token * kv_heads + head].
struct Stored {
  std::vector<int64_t> pages;
  std::vector<int64_t> positions;  // Of its queries.
  std::vector<Values> keys;
  std::vector<Values> values;
};

class EngineBatch {
 public:
  explicit EngineBatch(Problem problem)
      : given_(std::move(problem)),
        keys_(given_.format, given_.key_dim, given_.key_order, pool()),
        values_(given_.value_format.value_or(given_.format), given_.value_dim, given_.value_order,
                pool()) {
    std::vector<int64_t> free(pool().pages);
    std::iota(free.begin(), free.end(), 0);
    // The page before the guard stays last, so that the first request fills it.
    for (int64_t i = std::ssize(free) - 2; i > 0; --i) {
      std::swap(free[i], free[random_.between(0, i)]);
    }
    for (const Ask& ask : given_.asks) stored_.push_back(store(ask, free));
  }

  void check() {
    const AttentionPlan plan = make_plan();
    const int64_t tokens = std::ssize(plan.queries);
    const int64_t heads = given_.kv_heads * given_.group;
    Tensor q({tokens, heads, given_.key_dim}, random_.values(tokens * heads * given_.key_dim, 3));
    Tensor out({tokens, heads, given_.value_dim});
    Tensor lse({tokens, heads});
    AttendArguments with{
        .q = q.view(), .out = out.view(), .score = {scale(), given_.softcap}, .lse = lse.view()};
    Values wanted(heads);
    for (double& slope : wanted) {
      slope = given_.slopes ? std::ldexp(1 + random_.values(1)[0], -4) : 0;
    }
    Tensor slopes({heads}, wanted, given_.slopes.value_or(DType::kFloat32), Layout::kSpaced);
    if (given_.slopes) with.alibi_slopes = slopes.view();

    const auto executor = make_thread_pool(2);
    cpu::Workspace workspace(cpu::choose_kernel_set(), *executor);
    cpu::attend(view(), nullptr, plan, with, workspace);
    compare(q.values(), slopes.values(), out.values(), lse.values());
  }

 private:
  [[nodiscard]] PoolShape pool() const {
    int64_t pages = 1;
    for (const Ask& ask : given_.asks) pages += ask.length / given_.page_size + 1;
    return {pages, given_.page_size, given_.kv_heads};
  }

  [[nodiscard]] float scale() const { return 1 / std::sqrt(static_cast<float>(given_.key_dim)); }

  [[nodiscard]] KvView view() const {
    KvView kv{given_.kv_heads, keys_.view(), (given_.value_in_key ? keys_ : values_).view(),
              given_.latent};
    kv.values.dim = given_.value_dim;
    return kv;
  }

  Stored store(const Ask& ask, std::vector<int64_t>& free) {
    Stored stored;
    for (int64_t token = 0; token < ask.length; ++token) {
      const int64_t slot = token % given_.page_size;
      if (slot == 0) {
        stored.pages.push_back(free.back());
        free.pop_back();
      }
      const int64_t page = stored.pages.back();
      for (int64_t head = 0; head < given_.kv_heads; ++head) {
        stored.keys.push_back(keys_.fill(page, slot, head, random_));
        stored.values.push_back(given_.value_in_key ? stored.keys.back()
                                                    : values_.fill(page, slot, head, random_));
        if (token != ask.nan_value) continue;
        values_.poison(page, slot, head);
        stored.values.back()[0] = std::nan("");
      }
    }
    const int64_t before = ask.length - ask.queries;
    for (int64_t i = 0; i < ask.queries; ++i) {
      const int64_t parent = ask.parents.empty() ? i - 1 : ask.parents[i];
      stored.positions.push_back(parent < 0 ? before : stored.positions[parent] + 1);
    }
    return stored;
  }

  [[nodiscard]] AttentionPlan make_plan() const {
    PlanBuilder builder(given_.page_size, {given_.window});
    for (size_t i = 0; i < stored_.size(); ++i) {
      builder.add({.length = given_.asks[i].length,
                   .positions = stored_[i].positions,
                   .page_at = [&](int64_t index) { return stored_[i].pages.at(index); },
                   .parents = given_.asks[i].parents});
    }
    AttentionPlan plan = std::move(builder).finish();
    auto query = plan.queries.begin();
    for (const Ask& ask : given_.asks) {
      for (int64_t i = 0; i < ask.queries; ++i, ++query) {
        if (ask.two_way) query->last_visible = ask.length - 1;
      }
    }
    return plan;
  }

  /// The tokens that query `index` sees, each with its distance.
  [[nodiscard]] std::vector<std::pair<int64_t, int64_t>> seen_by(const Ask& ask,
                                                                 const Stored& stored,
                                                                 int64_t index) const {
    const int64_t position = stored.positions[index];
    const int64_t before = ask.length - ask.queries;
    std::vector<std::pair<int64_t, int64_t>> seen;
    int64_t stop = ask.two_way ? ask.length : position + 1;
    if (!ask.parents.empty()) {
      stop = before;
      for (int64_t node = index; node >= 0; node = ask.parents[node]) {
        seen.emplace_back(before + node, position - stored.positions[node]);
      }
    }
    for (int64_t token = 0; token < stop; ++token) {
      if (position - token < given_.window) seen.emplace_back(token, std::abs(position - token));
    }
    return seen;
  }

  /// The output and the log-sum-exp of one query head.
  [[nodiscard]] std::pair<Values, double> reference(
      const Stored& stored, const std::vector<std::pair<int64_t, int64_t>>& seen, int64_t kv_head,
      const double* query, double slope) const {
    Values sums(given_.value_dim);
    double total = 0;
    for (const auto& [token, distance] : seen) {
      const double* key = stored.keys[token * given_.kv_heads + kv_head].data();
      const double* value = stored.values[token * given_.kv_heads + kv_head].data();
      double score = scale() * std::inner_product(key, key + given_.key_dim, query, 0.0);
      if (given_.softcap > 0) score = given_.softcap * std::tanh(score / given_.softcap);
      const double weight = std::exp(score - slope * static_cast<double>(distance));
      total += weight;
      double* to = sums.data();
      for (int64_t i = 0; i < given_.value_dim; ++i) to[i] += weight * value[i];
    }
    for (double& sum : sums) sum /= total;
    return {sums, std::log(total)};
  }

  void compare(const Values& queries, const Values& slopes, const Values& outs,
               const Values& lses) const {
    int64_t row = 0;
    for (size_t request = 0; request < stored_.size(); ++request) {
      for (int64_t index = 0; index < given_.asks[request].queries; ++index) {
        const auto seen = seen_by(given_.asks[request], stored_[request], index);
        for (int64_t head = 0; head < std::ssize(slopes); ++head, ++row) {
          const auto actual = std::span(outs).subspan(row * given_.value_dim, given_.value_dim);
          if (seen.empty()) {
            ASSERT_TRUE(agree(actual, Values(given_.value_dim))) << "row " << row;
            ASSERT_EQ(lses[row], -std::numeric_limits<double>::infinity()) << "row " << row;
            continue;
          }
          const auto [out, lse] = reference(stored_[request], seen, head / given_.group,
                                            &queries[row * given_.key_dim], slopes[head]);
          ASSERT_TRUE(agree(actual, out, {1e-5})) << "row " << row;
          ASSERT_NEAR(lses[row], lse, 1e-5) << "row " << row;
        }
      }
    }
  }

  Problem given_;
  Random random_{1};
  EnginePlane keys_;
  EnginePlane values_;
  std::vector<Stored> stored_;
};

void check(Problem problem) { EngineBatch(std::move(problem)).check(); }

TEST_P(Kernels, AttendOverEveryOrderInEveryFloatFormat) {
  for (const Format format : kFloatFormats) {
    for (const auto& [keys, values] : {std::pair{Order::kSlotsFirst, Order::kSlotsFirst},
                                       {Order::kHeadsFirst, Order::kHeadsFirst},
                                       {Order::kSplit, Order::kChannelsFirst},
                                       {Order::kChannelsFirst, Order::kSlotsFirst},
                                       {Order::kSlotsFirst, Order::kSplit},
                                       {Order::kSpaced, Order::kSpaced},
                                       {Order::kBackwards, Order::kBackwards}}) {
      SCOPED_TRACE(testing::Message() << format_info(format).name << ", orders "
                                      << static_cast<int>(keys) << static_cast<int>(values));
      check({.format = format, .key_order = keys, .value_order = values, .key_dim = 64});
    }
  }
}

TEST_P(Kernels, RowsMeetAnyNumberOfQueryHeads) {
  for (const Format format : kFloatFormats) {
    for (const int64_t group : {1, 2, 3, 4, 5, 6, 7, 13, 32, 33}) {
      SCOPED_TRACE(testing::Message() << format_info(format).name << ", group " << group);
      // These sizes take tiles of every width, and end within a vector.
      check({.format = format, .group = group, .key_dim = 91, .value_dim = 107, .asks = {{35}}});
    }
  }
}

TEST_P(Kernels, RowsMayHaveAnySize) {
  for (const Format format : {Format::kFloat32, Format::kFloat16, Format::kFloat8E4M3}) {
    for (const int64_t dim : {1, 3, 4, 7, 8, 15, 16, 17, 40, 128, 300}) {
      for (const Order order : {Order::kSlotsFirst, Order::kChannelsFirst}) {
        SCOPED_TRACE(testing::Message() << format_info(format).name << ", dim " << dim);
        check({.format = format,
               .key_order = order,
               .value_order = order,
               .key_dim = dim,
               .value_dim = dim,
               .asks = {{37}, {18, 17}}});
      }
    }
  }
  check({.format = Format::kFloat32, .key_order = Order::kSplit, .key_dim = 300, .asks = {{20}}});
}

TEST_P(Kernels, PagesOfRowsMayHaveAnySize) {
  for (const int64_t page_size : {1, 2, 7, 24, 300}) {
    SCOPED_TRACE(page_size);
    check({.page_size = page_size});
    check({.key_order = Order::kHeadsFirst, .page_size = page_size, .window = 19});
    check({.key_order = Order::kSplit,
           .value_order = Order::kChannelsFirst,
           .page_size = page_size,
           .window = 37});
  }
}

TEST_P(Kernels, KeysAndValuesInRowsMayDifferInFormat) {
  check({.format = Format::kFloat8E4M3, .value_format = Format::kBFloat16});
  check({.format = Format::kFloat32, .value_format = Format::kFloat8E5M2});
}

TEST_P(Kernels, TasksShareOutManyHeadsAndLongContexts) {
  for (const Order order : {Order::kSlotsFirst, Order::kHeadsFirst, Order::kBackwards}) {
    const auto in_order = [&](Problem problem) {
      problem.key_order = problem.value_order = order;
      problem.key_dim = problem.value_dim = 16;
      check(std::move(problem));
    };
    in_order({.page_size = 1, .kv_heads = 35, .group = 1, .asks = {{70}}});
    in_order({.kv_heads = 11, .group = 4, .slopes = DType::kFloat32, .asks = {{40, 8}}});
    in_order({.kv_heads = 3, .asks = {{3000, 2}, {5}}});
  }
}

TEST_P(Kernels, ANanInRowsReachesOnlyTheQueriesThatSeeIt) {
  check({.kv_heads = 3,
         .value_dim = 21,
         .asks = {{.length = 40, .queries = 5, .nan_value = 38},
                  {.length = 40, .queries = 30, .nan_value = 25},
                  {.length = 2, .queries = 4, .nan_value = 0}}});
}

TEST_P(Kernels, AlibiFollowsTheSoftcapAndReachesTheLogSumExp) {
  for (const DType dtype : kFloatTypes) check({.group = 3, .softcap = 2, .slopes = dtype});
  check({.page_size = 5, .window = 19, .slopes = DType::kFloat32});
  check({.kv_heads = 3, .slopes = DType::kFloat32, .asks = {{2500}}});
}

TEST_P(Kernels, AlibiCountsDistanceBothWaysAndAlongATree) {
  check({.slopes = DType::kFloat32,
         .asks = {{50, 50, true}, {40, 2, true}, {30, 7, false, {-1, 0, 0, 2, -1, 4, 3}}}});
}

TEST_P(Kernels, AValueMayBeTheFrontOfItsKey) {
  for (const Format format : {Format::kBFloat16, Format::kFloat8E4M3}) {
    for (const auto& [key_dim, value_dim] : {std::pair{96, 64}, {72, 64}, {64, 20}}) {
      for (const bool latent : {false, true}) {
        SCOPED_TRACE(testing::Message() << key_dim << " and " << value_dim << ", " << latent);
        check({.format = format,
               .kv_heads = latent && key_dim == 96 ? 2 : 1,
               .group = 5,
               .key_dim = key_dim,
               .value_dim = value_dim,
               .value_in_key = true,
               .latent = latent});
      }
    }
  }
}

}  // namespace
}  // namespace pagedkv::test

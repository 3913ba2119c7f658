// TensorRT-LLM's operators for latent attention.
#include <array>
#include <cmath>
#include <cstring>

#include "cuda/ops/fixture.h"
#include "cuda/ops/float8.h"

namespace pagedkv::test {
namespace {

constexpr int64_t kSecondary = INT32_MIN;

class Pools : public OperatorTest {
 protected:
  static constexpr int64_t kLora = 16;
  static constexpr int64_t kRope = 8;
  static constexpr int64_t kFloat8 = 128;
  static constexpr float kScale = 0.7F;
  static constexpr int64_t kColumns = 4;
  static constexpr int64_t kBlocks = 8;
  static constexpr int64_t kSize = 12;  // Blocks straddle the words of the search for repeats.

  struct Case {
    Ints cached{0, 5, 5, 29};
    Ints all{0, 40, 40, 67};
    Ints table{4, kSecondary + 2, 0, 6, -1, -1, -1, -1, 5, 5, kSecondary, -1};
    int64_t rows = -1;  // Unless the lengths give them.
    int64_t longest = 35;
    bool secondary = true;
    bool float8 = false;
  };

  void make(const Case& c, bool storing) {
    clear();
    case_ = c;
    const int64_t rows = c.rows >= 0 ? c.rows
                         : storing   ? c.all.back() - c.cached.back()
                                     : c.all.back();
    dense_ = {&data(DType::kBFloat16, {rows, kLora}, 8), &data(DType::kBFloat16, {rows, kRope})};
    for (Array*& pool : pools_) {
      pool = &data(c.float8 ? DType::kUInt8 : DType::kBFloat16, {kBlocks, kSize, kLora + kRope});
    }
    Ints table(2 * requests() * 2 * kColumns, 12345);  // Only plane 0 of pool 1 is read.
    for (int64_t i = 0; i < std::ssize(c.table); ++i) {
      table[(requests() + i / kColumns) * 2 * kColumns + i % kColumns] = c.table[i];
    }
    table_ = &indexes(table, DType::kInt32, {2, requests(), 2, kColumns});
    cached_ = &indexes(c.cached);
    all_ = &indexes(c.all, DType::kInt32);
    if (c.float8) scale_ = &scales({kScale});
  }

  void expect_moved(bool storing) {
    for (int64_t b = 0, row = 0; b < requests(); ++b) {
      const int64_t first = storing ? case_.cached[b + 1] - case_.cached[b] : 0;
      for (int64_t p = first; p < case_.all[b + 1] - case_.all[b]; ++p, ++row) {
        if (p / kSize >= kColumns) continue;
        const int64_t entry = case_.table[b * kColumns + p / kSize];
        const int64_t block = (entry & INT32_MAX) + 1;
        if (block >= kBlocks || (entry < 0 && !case_.secondary)) continue;
        Array& pool = *pools_[entry < 0 ? 1 : 0];
        for (int64_t d = 0; d < kLora + kRope; ++d) {
          Array& dense = *dense_[d / kLora];
          if (case_.float8) {
            expect_scaled(storing, pool, {block, p % kSize, d}, dense, {row, d % kLora});
          } else if (storing) {
            pool.expect({block, p % kSize, d}, dense, {row, d % kLora});
          } else {
            dense.expect({row, d % kLora}, pool, {block, p % kSize, d});
          }
        }
      }
    }
  }

  /// Both directions multiply.
  void expect_scaled(bool storing, Array& pool, const Ints& slot, Array& dense, const Ints& token) {
    std::byte& code = pool.expected[pool.offset(slot)];
    std::byte* element = &dense.expected[dense.offset(token)];
    if (storing) {
      const auto x = static_cast<float>(decode(DType::kBFloat16, element));
      code = (element[1] & std::byte{0x80}) | std::byte{e4m3_.unsigned_code(x * kScale)};
      return;
    }
    auto finite = std::to_integer<uint8_t>(code);  // Which NaN a load gives is not specified.
    if (std::isnan(e4m3_.value(finite))) --finite;
    pool.set(slot, &finite);
    encode(DType::kBFloat16, e4m3_.value(finite) * kScale, element);
  }

  [[nodiscard]] int64_t requests() const { return std::ssize(case_.all) - 1; }

  template <class View>
  void with_cache(const std::function<void(const ops::MlaCache<View>&)>& body) const {
    const View none(nullptr, DType::kFloat32, {0});
    const std::array<View, 2> primary{none, pools_[0]->view};
    const std::array<View, 2> secondary{none, case_.secondary ? View(pools_[1]->view) : none};
    const std::array<int32_t, 4> mapping{0, 0, 1, 1};
    const auto scale = case_.float8 ? std::optional<ops::Scale>(scale_->view) : std::nullopt;
    body({table_->view, primary, secondary, {mapping.data(), DType::kInt32, {2, 2}}, scale, scale});
  }

  const Call append_ = [this](const ops::Options& options) {
    with_cache<MutableTensorView>([&](const auto& cache) {
      ops::append_paged_kv_cache_for_mla(dense_[0]->view, dense_[1]->view, requests(),
                                         cached_->view, all_->view, case_.longest, cache, 1,
                                         kLora + kRope, kSize, case_.float8 ? kFloat8 : 0, options);
    });
  };
  const Call load_ = [this](const ops::Options& options) {
    with_cache<TensorView>([&](const auto& cache) {
      ops::load_paged_kv_cache_for_mla(dense_[0]->view, dense_[1]->view, requests(), case_.longest,
                                       all_->view, cache, 1, kSize, case_.float8 ? kFloat8 : 0,
                                       options);
    });
  };

  const Float8 e4m3_{true};
  Case case_;
  std::array<Array*, 2> dense_{};
  std::array<Array*, 2> pools_{};
  Array* table_ = nullptr;
  Array* cached_ = nullptr;
  Array* all_ = nullptr;
  Array* scale_ = nullptr;
};

TEST_F(Pools, AppendAndLoadThroughBothPools) {
  for (const bool float8 : {false, true}) {
    for (const bool storing : {true, false}) {
      make({.longest = storing ? 35 : 40, .float8 = float8}, storing);
      expect_moved(storing);
      check(storing ? append_ : load_);
    }
  }
}

TEST_F(Pools, TheSecondaryPoolMayBePinnedHostMemory) {
  make({}, true);
  expect_moved(true);
  place(kGpu);
  Array& pool = *pools_[1];
  pool.gpu.reset();
  pool.view.device = Device();
  pool.view.data = pool.host.data();
  EXPECT_TRUE(says(refusal([&] { append_({}); }),
                   "secondary_pools[1] is in host memory that is not pinned"));
  must(cudaMallocHost(&pool.view.data, pool.host.size()));
  std::memcpy(pool.view.data, pool.host.data(), pool.host.size());
  append_({.stream = stream_});
  ops::synchronize(kGpu, stream_);
  std::memcpy(pool.host.data(), pool.view.data, pool.host.size());
  must(cudaFreeHost(pool.view.data));
  EXPECT_TRUE(hold(&Array::expected));
}

TEST_F(Pools, BadLengthsWriteNothing) {
  const auto fault = [&](const Case& c, const std::string& message) {
    make(c, true);
    check_fault(append_, "append_paged_kv_cache_for_mla: " + message);
  };
  fault({.cached = {1, 5, 5, 29}, .longest = 36}, "cu_ctx_cached_kv_lens[0] is 1");
  fault({.all = {0, 40, 39, 66}}, "cu_seq_lens[2] is 39, after 40");
  fault({.all = {0, 40, 40, 63}}, "cu_seq_lens gives request 2 a length of 23, but it has 24");
  fault({.longest = 34}, "max_input_uncached_seq_len is 34, but request 0 has 35");
  fault({.rows = 37}, "cu_seq_lens[3] gives 38 new tokens in all, but their tensors have 37 rows");
  fault({.rows = 0}, "cu_seq_lens[3] gives 38 new tokens");
  make({.rows = 68, .longest = 40}, false);
  check_fault(load_, "cu_ctx_cached_kv_lens[3] gives 67 cached tokens");
}

TEST_F(Pools, TokensWithoutABlockAreSkippedAndReported) {
  for (const bool storing : {true, false}) {
    const auto fault = [&](const Ints& table, int64_t length, bool secondary,
                           const std::string& message) {
      make({{0, 2}, {0, length}, table, -1, 60, secondary}, storing);
      expect_moved(storing);
      check_fault(storing ? append_ : load_, message);
    };
    fault({0, 1, 2, 3}, 49, true, "position 48 of request 0 lies in its block 4");
    fault({0, 7, 2, 3}, 30, true,
          "block 1 of request 0 at block 8 of the primary pool, which has 8");
    fault({0, 1, -1, 3}, 30, true, "at block 2147483648 of the secondary pool, which has 8");
    fault({0, kSecondary, 2, 3}, 30, false, "at block 1 of the secondary pool, which has 0");
  }
}

TEST_F(Pools, RequestsMayShareABlockButNoSlot) {
  // Request 0 writes from slot 5 of block 0 to slot 3 of block 3. Request 1 writes one token.
  const auto second_at = [&](int64_t block, int64_t slot) {
    make({{0, 5, 5 + slot}, {0, 40, 41 + slot}, {0, 1, 2, 3, block, 0, 0, 0}}, true);
    expect_moved(true);
  };
  for (const auto& [block, slot] : {std::pair(0, 4), {3, 4}, {4, 0}}) {
    second_at(block, slot);
    check(append_);
  }
  for (const auto& [block, slot] :
       {std::pair(0, 5), {0, 11}, {1, 0}, {1, 11}, {2, 6}, {3, 0}, {3, 3}}) {
    second_at(block, slot);
    check_fault(append_, "in the same slots as others", true);
  }
}

class Planes : public OperatorTest {
 protected:
  static constexpr int64_t kHeads = 3;
  static constexpr int64_t kDim = 16;
  static constexpr int64_t kRope = 8;
  static constexpr int64_t kSize = 4;

  std::array<Array*, 3> tokens(int64_t rows) {
    return {&data(DType::kFloat16, {rows, kHeads, kDim}, 8),
            &data(DType::kFloat16, {rows, kHeads, kDim}, 0, 0, {2, 1, 0}),
            &data(DType::kFloat16, {rows, kRope})};
  }

  /// Without `cached`, the first form of the operator.
  Call make(const Ints& cached, const Ints& all, int64_t longest, bool valid,
            int64_t spare_rows = 0) {
    clear();
    const int64_t requests = std::ssize(all) - 1;
    const Ints old = cached.empty() ? Ints(all.size()) : cached;
    Array& output = data(DType::kFloat16, {requests + 1, 2, (longest + kSize - 1) / kSize, kHeads,
                                           kSize, kDim + kRope});
    const auto first = tokens(old.back());
    const auto second = tokens(all.back() - old.back() + spare_rows);
    for (int64_t b = 0; valid && b < requests; ++b) {
      for_each_index({all[b + 1] - all[b], kHeads, kDim + kRope}, [&](const Ints& i) {
        const int64_t p = i[0];
        const int64_t h = i[1];
        const int64_t d = i[2];
        const bool is_old = p < old[b + 1] - old[b];
        const auto& from = is_old ? first : second;
        const int64_t row = is_old ? old[b] + p : all[b] - old[b + 1] + p;
        const auto at = [&](int64_t plane) { return Ints{b, plane, p / kSize, h, p % kSize, d}; };
        if (d >= kDim) return output.expect(at(0), *from[2], {row, d - kDim});
        for (const int plane : {0, 1}) output.expect(at(plane), *from[plane], {row, h, d});
      });
    }
    const Array& lengths = indexes(all);
    const Array* cached_lengths = cached.empty() ? nullptr : &indexes(cached);
    return [=, &output, &lengths](const ops::Options& options) {
      if (cached_lengths == nullptr) {
        return ops::set_paged_kv_cache_for_mla(output.view, second[0]->view, second[1]->view,
                                               second[2]->view, requests, lengths.view, longest,
                                               kHeads, kDim, kRope, kSize, options);
      }
      ops::set_paged_kv_cache_v2_for_mla(
          output.view, first[0]->view, first[1]->view, first[2]->view, second[0]->view,
          second[1]->view, second[2]->view, requests, cached_lengths->view, lengths.view, longest,
          kHeads, kDim, kRope, kSize, options);
    };
  }
};

TEST_F(Planes, BothFormsLayOutKeysAndValues) {
  check(make({}, {0, 9, 9, 12}, 9, true));
  check(make({0, 6, 6, 9, 9}, {0, 9, 9, 12, 17}, 10, true));
  check(make({0, 0}, {0, 2}, 2, true));
  check(make({}, {0}, 0, true));
}

TEST_F(Planes, BadLengthsWriteNothing) {
  check_fault(make({}, {0, 3, 12}, 8, false),
              "set_paged_kv_cache_for_mla: max_input_seq_len is 8, but request 1 has 9");
  check_fault(make({}, {0, 3}, 0, false), "max_input_seq_len is 0");
  check_fault(make({0, 6}, {0, 9}, 8, false), "max_input_seq_len is 8, but request 0 has 9");
  check_fault(make({0, 6}, {0, 9}, 9, false, 1),
              "gives 3 new tokens in all, but their tensors have 4 rows");
}

}  // namespace
}  // namespace pagedkv::test

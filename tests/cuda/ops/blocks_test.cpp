// The operators that copy whole blocks, the gather, and the merge of states.
#include <cmath>
#include <cstring>
#include <limits>

#include "cuda/ops/fixture.h"

namespace pagedkv::test {
namespace {

constexpr int64_t kHuge = std::numeric_limits<int64_t>::max();

class Blocks : public OperatorTest {
 protected:
  static void expect_pairs(Array& to, const Array& from, const Ints& pairs) {
    for (size_t i = 0; i < pairs.size(); i += 2) {
      for (int64_t j = 0; j < to.size(1); ++j) to.expect({pairs[i + 1], j}, from, {pairs[i], j});
    }
  }

  static Call copying(const std::vector<Array*>& caches, const Array& mapping) {
    return [caches, &mapping](const ops::Options& options) {
      std::vector<MutableTensorView> views;
      views.reserve(caches.size());
      for (const Array* cache : caches) views.push_back(cache->view);
      ops::copy_blocks(views, mapping.view, options);
    };
  }

  static Call swapping(const Array& src, const Array& dst, const Array& mapping) {
    return [&](const ops::Options& options) {
      ops::swap_blocks(src.view, dst.view, mapping.view, options);
    };
  }
};

TEST_F(Blocks, CopyWithinManyCachesOfDifferentSizes) {
  const Ints pairs{0, 2, 0, 5, 4, 4, 3, 1};
  for (const bool flat : {true, false}) {
    clear();
    std::vector<Array*> caches;
    for (int64_t i = 0; i < 19; ++i) {
      caches.push_back(&data(i % 2 == 0 ? DType::kFloat16 : DType::kUInt8,
                             {6 + i % 3, i == 2 ? 2400 : 4 * i}, i % 4 == 0 ? 8 : 0));
      expect_pairs(*caches.back(), *caches.back(), pairs);
    }
    caches.push_back(caches[4]);
    check(copying(
        caches, indexes(pairs, flat ? DType::kInt32 : DType::kInt64, flat ? Ints{8} : Ints{4, 2})));
  }
}

TEST_F(Blocks, CopyWithinALoneLatentCache) {
  Array& cache = data(DType::kBFloat16, {5, 72}, 8);
  const Ints pairs{4, 0, 4, 2};
  const Array& mapping = indexes(pairs);
  expect_pairs(cache, cache, pairs);
  check(copying({&cache}, mapping));
  check([&](const ops::Options& options) {
    ops::copy_blocks({&cache.view, 1}, {}, mapping.view, options);
  });
}

TEST_F(Blocks, SwapBySizeInBytes) {
  for (const int64_t size : {7, 48}) {
    clear();
    const Array& src = data(DType::kFloat16, {4, 6, 5}, 0, 0, {0, 2, 1});
    Array& dst = data(DType::kUInt8, {size * 3 + 2});
    std::memcpy(dst.expected.data(), &src.before[4 * size], size);
    const auto swap = [&](const Ints& pairs) -> Call {
      return [&, mapping = &indexes(pairs)](const ops::Options& options) {
        ops::swap_blocks(src.view, dst.view, size, mapping->view, options);
      };
    };
    check_fault(swap({4, 0, 1, 3}), "block_mapping[1] has destination 3, but there are 3 blocks");
    std::memcpy(&dst.expected[2 * size], &src.before[size], size);
    check(swap({4, 0, 1, 2}));
  }
}

TEST_F(Blocks, MoreTilesThanAGridHasBlocks) {
  // Bytes that cannot be taken several at once, in rows just wider than a tile.
  constexpr int64_t kPairs = 36000;
  Array& src = data(DType::kUInt8, {7, 257});
  Array& dst = data(DType::kUInt8, {kPairs, 257});
  Ints pairs;
  for (const int64_t to : distinct(random_, kPairs, kPairs)) {
    const int64_t from = random_.between(0, 6);
    pairs.insert(pairs.end(), {from, to});
    std::memcpy(&dst.expected[to * 257], &src.before[from * 257], 257);
  }
  const Call swap = swapping(src, dst, indexes(pairs));
  place(kGpu);
  swap({.stream = stream_});
  EXPECT_TRUE(hold(&Array::expected));
}

TEST_F(Blocks, SwapOnOneGpuAndWithinOneTensor) {
  Array& src = data(DType::kFloat32, {3, 20}, 4);
  Array& dst = data(DType::kFloat32, {5, 20});
  const Ints pairs{2, 0, 0, 1, 2, 4};
  expect_pairs(dst, src, pairs);
  check(swapping(src, dst, indexes(pairs)));
  dst.expected = dst.before;
  expect_pairs(dst, dst, {3, 3, 0, 1});
  Array& mapping = indexes({3, 3, 0, 1});
  check(swapping(dst, dst, mapping));

  place(kGpu);
  TensorView part = dst.view;
  part.shape[0] = 4;
  EXPECT_TRUE(says(refusal([&] { ops::swap_blocks(part, dst.view, mapping.view); }),
                   "overlap; pass it on the host"));
  EXPECT_TRUE(
      says(refusal([&] { ops::swap_blocks(src.view, dst.view.on(Device::cuda(1)), mapping.view); }),
           "dst is on cuda:1"));
}

TEST_F(Blocks, SwapBetweenTheHostAndAGpu) {
  Array& src = data(DType::kFloat16, {4, 40}, 8);
  Array& dst = data(DType::kFloat16, {6, 40}, 16);
  const Ints pairs{3, 0, 0, 5, 3, 2};
  Array& mapping = indexes(pairs, DType::kInt32, {3, 2});
  expect_pairs(dst, src, pairs);
  const Call swap = swapping(src, dst, mapping);
  for (Array* on_host : {&src, &dst}) {
    for (const bool pinned : {false, true}) {
      place(kGpu, Small::kHost);
      Bytes& bytes = on_host->host;
      void* memory = nullptr;
      must(cudaMallocHost(&memory, bytes.size()));
      std::memcpy(memory, bytes.data(), bytes.size());
      on_host->gpu.reset();
      on_host->view.device = Device();
      on_host->view.data = pinned ? memory : bytes.data();
      swap({.stream = stream_});
      ops::synchronize(kGpu, stream_);
      if (pinned) std::memcpy(bytes.data(), memory, bytes.size());
      EXPECT_TRUE(hold(&Array::expected)) << (pinned ? "pinned" : "pageable");
      mapping.view.device = kGpu;
      EXPECT_TRUE(says(refusal([&] { swap({}); }), "block_mapping is on cuda:0"));
      must(cudaFreeHost(memory));
    }
  }
}

TEST_F(Blocks, BadPairsAreReported) {
  const auto fault = [&](const Ints& bad, const std::string& message, bool racy) {
    clear();
    Array& keys = data(DType::kFloat16, {7, 8});
    Array& values = data(DType::kFloat16, {6, 8});
    for (Array* cache : {&keys, &values}) expect_pairs(*cache, *cache, {0, 1});
    check_fault(copying({&keys, &values}, indexes({0, 1, bad[0], bad[1]})), message, racy);
  };
  fault({6, 2}, "copy_blocks: block_mapping[1] has source 6, but there are 6 blocks", false);
  fault({-1, 2}, "block_mapping[1] has source -1", false);
  fault({2, 6}, "block_mapping[1] has destination 6", false);
  fault({2, -kHuge}, "block_mapping[1] has destination -9", false);
  fault({2, 1}, "has destination 1, as has another pair", true);
  fault({1, 2}, "block_mapping[1] has source 1, which is another pair's destination", true);
  fault({0, 0}, "block_mapping[0] has source 0, which is another pair's destination", false);
}

class Gather : public OperatorTest {
 protected:
  static constexpr int64_t kBlocks = 6;
  static constexpr int64_t kBlockSize = 3;
  static constexpr int64_t kColumns = 4;

  struct Case {
    Ints lengths;  // As passed.
    int64_t rows = 0;
    Ints offsets{};
    bool cumulative = false;
    bool nz = false;
    Ints order{};
    bool valid = true;
  };

  Call make(const Case& c) {
    clear();
    const int64_t sequences = std::ssize(c.lengths) - (c.cumulative ? 1 : 0);
    Ints table(sequences * kColumns);
    for (int64_t& block : table) block = random_.between(-1, kBlocks);
    std::vector<Array*> all;
    for (const DType dtype : {DType::kUInt8, DType::kFloat16}) {
      const int64_t e = dtype == DType::kUInt8 ? 32 : 16;
      Array& cache = data(
          dtype, c.nz ? Ints{kBlocks, 64 / e, kBlockSize, e} : Ints{kBlocks, kBlockSize, 2, 32}, 0,
          0, c.order);
      Array& out = data(dtype, c.nz ? Ints{c.rows, 64} : Ints{c.rows, 2, 32}, 16);
      all.insert(all.end(), {&cache, &out});
      for (int64_t i = 0, row = 0; c.valid && i < sequences; ++i) {
        const int64_t length = c.cumulative ? c.lengths[i + 1] - c.lengths[i] : c.lengths[i];
        for (int64_t j = 0; j < length && row < c.rows; ++j, ++row) {
          const int64_t column =
              (c.offsets.empty() ? 0 : c.offsets[i] / kBlockSize) + j / kBlockSize;
          const int64_t block = column < kColumns ? table[i * kColumns + column] : -1;
          for (int64_t f = 0, o = j % kBlockSize; f < 64; ++f) {
            const Ints at = c.nz ? Ints{row, f} : Ints{row, f / 32, f % 32};
            if (block < 0 || block >= kBlocks) {
              out.expect_zero(at);
            } else {
              out.expect(at, cache,
                         c.nz ? Ints{block, f / e, o, f % e} : Ints{block, o, f / 32, f % 32});
            }
          }
        }
      }
    }
    all.push_back(&indexes(table, DType::kInt32, {sequences, kColumns}));
    all.push_back(&indexes(c.lengths));
    if (!c.offsets.empty()) all.push_back(&indexes(c.offsets));
    return [all, c](const ops::Options& options) {
      ops::gather_pa_kv_cache(
          all[0]->view, all[2]->view, all[4]->view, all[5]->view, all[1]->view, all[3]->view,
          c.offsets.empty() ? std::nullopt : std::optional<TensorView>(all[6]->view), c.cumulative,
          c.nz ? "PA_NZ" : "Norm", options);
    };
  }
};

TEST_F(Gather, EveryKindOfLengthAndLayout) {
  Ints many(301);
  for (int64_t& length : many) length = random_.one_in(8) ? random_.between(1, 4) : 0;
  Ints sums{0};
  for (const int64_t length : many) sums.push_back(sums.back() + length);
  const std::vector<Case> cases{
      {.lengths = {5, 0, 14, 3}, .rows = 25},
      {.lengths = {5, 0, 14, 3}, .rows = 9, .nz = true},
      {.lengths = {0, 0, 5, 5, 12}, .rows = 14, .offsets = {1, 4, 0, 7}, .cumulative = true},
      {.lengths = {4, kHuge, kHuge}, .rows = 20, .offsets = {kHuge, 3, 0}},
      {.lengths = {7, 2}, .rows = 9, .order = {3, 0, 2, 1}},
      {.lengths = many, .rows = sums.back() + 2},
      {.lengths = sums, .rows = sums.back(), .cumulative = true},
      {.lengths = {}, .rows = 2},
      {.lengths = {0}, .rows = 2, .cumulative = true},
      {.lengths = {3}, .rows = 0}};
  for (size_t i = 0; i < cases.size(); ++i) {
    SCOPED_TRACE(i);
    check(make(cases[i]));
  }
}

TEST_F(Gather, NzIntoOutputsThatKeepTheirHeads) {
  const Array& cache = data(DType::kFloat16, {3, 6, 2, 16});
  // The heads of the keys lie apart, and those of the values end inside a run of 16.
  Array& key = data(DType::kFloat16, {3, 3, 32}, 8, 0, {1, 0, 2});
  Array& value = data(DType::kFloat16, {3, 8, 12}, 8);
  const Ints blocks{2, 0};
  const Array& table = indexes(blocks, DType::kInt32, {1, 2});
  const Array& lengths = indexes({3});
  for (Array* out : {&key, &value}) {
    for_each_index({3, out->size(1), out->size(2)}, [&](const Ints& i) {
      const int64_t f = i[1] * out->size(2) + i[2];
      out->expect(i, cache, {blocks[i[0] / 2], f / 16, i[0] % 2, f % 16});
    });
  }
  check([&](const ops::Options& options) {
    ops::gather_pa_kv_cache(cache.view, cache.view, table.view, lengths.view, key.view, value.view,
                            {}, false, "PA_NZ", options);
  });
}

TEST_F(Gather, BadLengthsWriteNothing) {
  Ints many(300, 1);
  many.back() = -kHuge;
  check_fault(make({.lengths = many, .rows = 5, .valid = false}),
              "gather_pa_kv_cache: seq_lens[299] is -9");
  check_fault(make({.lengths = {2, 2}, .rows = 4, .offsets = {0, -3}, .valid = false}),
              "seq_offset[1] is -3");
  check_fault(make({.lengths = {1, 2}, .rows = 4, .cumulative = true, .valid = false}),
              "seq_lens[0] is 1; cumulative");
  check_fault(
      make({.lengths = {0, 3, -kHuge, kHuge}, .rows = 0, .cumulative = true, .valid = false}),
      ", after 3; cumulative");
}

class Merge : public OperatorTest {
 protected:
  static constexpr int64_t kTokens = 7;
  static constexpr int64_t kHeads = 3;

  /// The first row is empty in every part, and a third of the others are.
  void add_part(DType dtype, int64_t dim, const Ints& order) {
    Array& out = *outs_.emplace_back(&data(dtype, {kTokens, kHeads, dim}, 8, 0, order));
    Array& lse = *lses_.emplace_back(&data(DType::kFloat32, {kTokens, kHeads}, 1));
    for_each_index({kTokens, kHeads}, [&](const Ints& row) {
      const bool empty = row == Ints{0, 0} || random_.one_in(3);
      const float value = empty ? -INFINITY : static_cast<float>(200 + random_.values(1, 4)[0]);
      lse.set(row, &value);
      for (int64_t j = 0; j < dim; ++j) {
        std::array<std::byte, 4> element{};
        encode(dtype, empty ? NAN : random_.values(1)[0], element.data());
        out.set({row[0], row[1], j}, element.data());
      }
    });
  }

  void check_into(Array& out, Array& lse) {
    place(kGpu);
    std::vector<TensorView> outs;
    std::vector<TensorView> lses;
    for (size_t i = 0; i < outs_.size(); ++i) {
      outs.emplace_back(outs_[i]->view);
      lses.emplace_back(lses_[i]->view);
    }
    merge_states(outs, lses, out.view, lse.view, stream_);
    const Bytes got_out = read(out);
    const Bytes got_lse = read(lse);
    const auto at = [](const Array& array, const Bytes& bytes, const Ints& index) {
      return decode(array.layout.dtype, &bytes[array.offset(index)]);
    };
    for_each_index({kTokens, kHeads, out.size(2)}, [&](const Ints& i) {
      const Ints row{i[0], i[1]};
      double total = 0;
      double sum = 0;
      for (size_t part = 0; part < outs_.size(); ++part) {
        const double weight = std::exp(at(*lses_[part], lses_[part]->before, row));
        total += weight;
        if (weight > 0) sum += weight * at(*outs_[part], outs_[part]->before, i);
      }
      EXPECT_NEAR(at(out, got_out, i), total > 0 ? sum / total : 0,
                  1e-6 + spacing(out.layout.dtype) / 2);
      EXPECT_FLOAT_EQ(at(lse, got_lse, row), std::log(total));
      std::memcpy(&out.expected[out.offset(i)], &got_out[out.offset(i)], size_of(out.layout.dtype));
      std::memcpy(&lse.expected[lse.offset(row)], &got_lse[lse.offset(row)], sizeof(float));
    });
    EXPECT_TRUE(hold(&Array::expected));

    lses.back().device = Device();
    EXPECT_TRUE(
        says(refusal([&] { merge_states(outs, lses, out.view, lse.view); }), "] is on cpu"));
  }

  std::vector<Array*> outs_;
  std::vector<Array*> lses_;
};

TEST_F(Merge, PartsOfEveryTypeIntoOneOfThem) {
  for (const DType dtype : kFloatTypes) add_part(dtype, 264, {});
  check_into(*outs_[1], *lses_[2]);
}

TEST_F(Merge, ManyPartsWithAnyStrides) {
  for (int i = 0; i < 17; ++i) add_part(kFloatTypes[i % 3], 5, i % 2 == 0 ? Ints{2, 0, 1} : Ints{});
  Array& out = data(DType::kFloat32, {kTokens, kHeads, 5}, 0, 0, {1, 2, 0});
  check_into(out, data(DType::kFloat32, {kTokens, kHeads}));
}

}  // namespace
}  // namespace pagedkv::test

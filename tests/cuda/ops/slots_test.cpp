// The operators that address a cache slot by slot, and FP8.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>

#include "cuda/ops/fixture.h"
#include "cuda/ops/float8.h"

namespace pagedkv::test {
namespace {

class Slots : public OperatorTest {
 protected:
  struct Sizes {
    DType dtype = DType::kFloat16;
    int64_t heads = 2;
    int64_t dim = 16;
    int64_t x = 0;  // For x-split caches.
    int64_t padding = 0;
    int64_t skew = 0;
    int64_t blocks = 5;
    int64_t block_size = 6;
    Ints order{};
  };

  /// Values are twice as wide as keys.
  void make(const Sizes& s, const Ints& slots, const Float8* float8 = nullptr,
            DType index = DType::kInt64) {
    clear();
    sizes_ = s;
    slots_ = slots;
    float8_ = float8;
    const DType stored = float8 != nullptr ? DType::kUInt8 : s.dtype;
    for (const int64_t half : {0, 1}) {
      const int64_t dim = s.dim << half;
      tokens_[half] = &data(s.dtype, {std::ssize(slots) + 1, s.heads, dim}, s.padding, s.skew);
      const Ints shape = s.x == 0    ? Ints{s.blocks, s.block_size, s.heads, dim}
                         : half == 0 ? Ints{s.blocks, s.heads, dim / s.x, s.block_size, s.x}
                                     : Ints{s.blocks, s.heads, dim, s.block_size};
      caches_[half] = &data(stored, shape, s.padding, 0, s.order);
    }
    mapping_ = &indexes(slots, index);
  }

  /// Calls `body(half, index of the token's element, index of the cache's)`; the last is empty for
  /// a negative slot.
  void for_each_element(const std::function<void(int, const Ints&, const Ints&)>& body) {
    for (const int half : {0, 1}) {
      for_each_index({std::ssize(slots_), sizes_.heads, sizes_.dim << half}, [&](const Ints& i) {
        const int64_t slot = slots_[i[0]];
        const int64_t b = slot / sizes_.block_size;
        const int64_t o = slot % sizes_.block_size;
        if (b >= sizes_.blocks) return;
        body(half, i,
             slot < 0        ? Ints{}
             : sizes_.x == 0 ? Ints{b, o, i[1], i[2]}
             : half == 0     ? Ints{b, i[1], i[2] / sizes_.x, o, i[2] % sizes_.x}
                             : Ints{b, i[1], i[2], o});
      });
    }
  }

  /// Keys have a scale for each head, and values one.
  void scale(const std::vector<float>& of_keys, float of_values) {
    factors_ = {of_keys, std::vector(of_keys.size(), of_values)};
    scales_ = {&scales(of_keys), &scales({of_values})};
  }

  void expect_stored() {
    for_each_element([&](int half, const Ints& token, const Ints& place) {
      if (place.empty()) return;
      if (float8_ == nullptr) return caches_[half]->expect(place, *tokens_[half], token);
      const float factor = factors_[half][token[1]];
      if (!(factor > 0) || std::isinf(factor)) return;
      const std::byte* element = &tokens_[half]->before[tokens_[half]->offset(token)];
      const auto x = static_cast<float>(decode(sizes_.dtype, element));
      caches_[half]->expected[caches_[half]->offset(place)] =
          (element[size_of(sizes_.dtype) - 1] & std::byte{0x80}) |
          std::byte{float8_->unsigned_code(x / factor)};
    });
  }

  void expect_loaded() {
    place(Device());
    if (float8_ != nullptr) load_({});  // The CPU decides the bits of each NaN.
    for_each_element([&](int half, const Ints& token, const Ints& at) {
      Array& out = *tokens_[half];
      if (at.empty()) return out.expect_zero(token);
      if (float8_ == nullptr) return out.expect(token, *caches_[half], at);
      const auto code = std::to_integer<uint8_t>(caches_[half]->before[caches_[half]->offset(at)]);
      const float x = float8_->value(code) * factors_[half][token[1]];
      const int64_t offset = out.offset(token);
      if (!std::isnan(x)) return encode(sizes_.dtype, x, &out.expected[offset]);
      EXPECT_TRUE(std::isnan(decode(sizes_.dtype, &out.host[offset])));
      std::memcpy(&out.expected[offset], &out.host[offset], size_of(sizes_.dtype));
    });
  }

  [[nodiscard]] const char* format() const { return float8_ != nullptr ? float8_->name : "auto"; }
  [[nodiscard]] ops::Scale scale_of(int half) const {
    return float8_ != nullptr ? ops::Scale(scales_[half]->view) : 1.0F;
  }

  const Call store_ = [this](const ops::Options& options) {
    (sizes_.x > 0 ? ops::reshape_and_cache : ops::reshape_and_cache_flash)(
        tokens_[0]->view, tokens_[1]->view, caches_[0]->view, caches_[1]->view, mapping_->view,
        format(), scale_of(0), scale_of(1), options);
  };
  const Call load_ = [this](const ops::Options& options) {
    ops::reconstruct_from_cache(caches_[0]->view, caches_[1]->view, mapping_->view,
                                tokens_[0]->view, tokens_[1]->view, format(), scale_of(0),
                                scale_of(1), options);
  };

  Sizes sizes_;
  Ints slots_;
  const Float8* float8_ = nullptr;
  std::array<Array*, 2> tokens_{};
  std::array<Array*, 2> caches_{};
  std::array<Array*, 2> scales_{};
  std::array<std::vector<float>, 2> factors_;
  Array* mapping_ = nullptr;
};

TEST_F(Slots, EveryLayoutAndWidthOfAccess) {
  const std::vector<Sizes> all{{},
                               {.padding = 4},
                               {.padding = 2},
                               {.skew = 1},
                               {.dtype = DType::kUInt8, .dim = 7},
                               {.dtype = DType::kFloat32, .heads = 3, .dim = 180},
                               {.dim = 1},
                               {.padding = 8, .order = {0, 2, 1, 3}},
                               {.x = 8},
                               {.dtype = DType::kFloat32, .dim = 12, .x = 4, .padding = 3},
                               {.dim = 9, .x = 3, .block_size = 5}};
  for (size_t i = 0; i < all.size(); ++i) {
    SCOPED_TRACE(i);
    Ints slots = distinct(random_, 11, 25);
    slots[3] = -1;
    slots[7] = -70;
    make(all[i], slots, nullptr, i % 2 == 0 ? DType::kInt64 : DType::kInt32);
    expect_stored();
    check(store_);
    if (all[i].x == 0) continue;
    slots[1] = slots[0];
    make(all[i], slots);
    expect_loaded();
    check(load_);
  }
}

TEST_F(Slots, NoTokens) {
  make({}, {});
  check(store_);
}

TEST_F(Slots, EveryHalfAndTheNeighboursOfEveryTieBecomeTheRightFloat8) {
  for (const bool e4m3 : {true, false}) {
    const Float8 float8(e4m3);
    for (const DType dtype : kFloatTypes) {
      const bool wide = dtype == DType::kFloat32;
      make({.dtype = dtype, .heads = 1, .dim = wide ? 512 : 2048, .blocks = 1, .block_size = 16},
           distinct(random_, wide ? 2 : 16, 16), &float8);
      // The keys stay random for float32. For the others, the two tensors hold each pattern.
      for (const int half : {0, 1}) {
        for_each_index({std::ssize(slots_), 1, sizes_.dim << half}, [&](const Ints& i) {
          const int64_t n = i[0] * (sizes_.dim << half) + i[2];
          if (!wide) {
            const auto bits = static_cast<uint16_t>(half == 1 ? n : 2 * n + 1);
            return tokens_[half]->set(i, &bits);
          }
          if (half == 0) return;
          const auto code = static_cast<uint8_t>(n / 3);
          const float tie = (float8.value(code) + float8.value(code + 1)) / 2;
          const float x = n % 3 == 0 ? tie : std::nextafter(tie, n % 3 == 1 ? 1e9F : -1e9F);
          tokens_[half]->set(i, &x);
        });
      }
      scale({0.7F}, 1);
      expect_stored();
      place(kGpu);
      store_({.stream = stream_});
      EXPECT_TRUE(hold(&Array::expected)) << float8.name << ' ' << static_cast<int>(dtype);
    }
  }
}

TEST_F(Slots, Float8IsStoredAndEveryCodeLoadedWithAScaleForEachHead) {
  for (const bool e4m3 : {true, false}) {
    const Float8 float8(e4m3);
    for (const DType dtype : kFloatTypes) {
      SCOPED_TRACE(testing::Message() << float8.name << ' ' << static_cast<int>(dtype));
      // Keys go eight at a time, and values one by one.
      const Sizes sizes{
          .dtype = dtype, .heads = 3, .dim = 32, .x = 16, .blocks = 2, .block_size = 4};
      const Ints slots{5, 0, 1, -1, 2, 3, 4, 6, 7};
      make(sizes, slots, &float8);
      scale({0.7F, 1e-39F, 3e35F}, 0.3F);
      expect_stored();
      check(store_);

      make(sizes, slots, &float8);
      scale({0.7F, 1e-39F, 3e35F}, 1.3F);
      std::array<std::array<uint8_t, 3>, 2> codes{};
      for_each_element([&](int half, const Ints& token, const Ints& at) {
        if (at.empty()) return;
        caches_[half]->set(at, &codes[half][token[1]]);
        ++codes[half][token[1]];
      });
      expect_loaded();
      check(load_);
    }
  }
}

TEST_F(Slots, ABadSlotIsSkippedAndReported) {
  for (const int64_t bad : {int64_t{30}, int64_t{1} << 32, std::numeric_limits<int64_t>::max()}) {
    const std::string message =
        ": slot_mapping[2] is " + std::to_string(bad) + ", but the caches have 30";
    make({}, {29, 0, bad, 4});
    expect_stored();
    check_fault(store_, "reshape_and_cache_flash" + message);
    make({.x = 8}, {29, -1, bad, 4});
    expect_loaded();
    check_fault(load_, "reconstruct_from_cache" + message);
  }
}

TEST_F(Slots, ARepeatedSlotIsReportedWhereverItLies) {
  const Sizes large{.dtype = DType::kUInt8, .heads = 1, .dim = 1, .blocks = 9000, .block_size = 32};
  Ints slots = distinct(random_, 2400, 3000);
  for (const int64_t slot : Ints{131071, 131072, 131072 + slots[0], 287999}) slots.push_back(slot);
  make(large, slots);
  expect_stored();
  check(store_);
  for (const int64_t twice : {slots[0], int64_t{131071}, int64_t{131072}, int64_t{287999}}) {
    slots[5] = twice;
    make(large, slots);
    check_fault(store_, "is " + std::to_string(twice) + ", as is another entry", true);
  }
}

TEST_F(Slots, ABadScaleSkipsItsHead) {
  const Float8 float8(true);
  for (const float bad : {0.0F, -2.0F, INFINITY, NAN}) {
    make({.heads = 3}, {-1, 7, 3}, &float8);
    scale({1, 2, bad}, 1);
    expect_stored();
    check_fault(
        store_,
        (testing::Message() << "reshape_and_cache_flash: k_scale[2] is " << bad).GetString());
  }
}

TEST_F(Slots, OffsetsHaveSixtyFourBits) {
  make({.blocks = 1}, {4, 1});
  expect_stored();
  const int64_t far = 3;
  for (int64_t i = 0; i < 2; ++i) {
    const int64_t slot = slots_[i] + far * sizes_.block_size;
    mapping_->set({i}, &slot);
  }
  check([&](const ops::Options& options) {
    // Only the last block exists.
    for (Array* cache : caches_) {
      constexpr int64_t kStride = int64_t{1} << 32;
      cache->view.shape[0] = far + 1;
      cache->view.strides[0] = kStride;
      cache->view.data =
          reinterpret_cast<void*>(reinterpret_cast<intptr_t>(cache->view.data) - far * kStride * 2);
    }
    store_(options);
  });
}

TEST_F(Slots, TensorsOnTheWrongDeviceAreNamed) {
  make({}, {1, 2});
  const auto refused = [&](Device device, Array& moved, Device to) {
    place(device);
    moved.view.device = to;
    std::string message = refusal([&] { store_({.stream = stream_}); });
    EXPECT_TRUE(hold(&Array::before));
    return message;
  };
  EXPECT_TRUE(
      says(refused(kGpu, *tokens_[1], Device()), "value is on cpu, but key_cache is on cuda:0"));
  EXPECT_TRUE(says(refused(kGpu, *caches_[1], Device::cuda(1)), "value_cache is on cuda:1"));
  EXPECT_TRUE(says(refused(kGpu, *mapping_, Device::cuda(1)), "slot_mapping is on cuda:1"));
  EXPECT_TRUE(says(refused(Device(), *mapping_, kGpu), "slot_mapping is on cuda:0"));
  EXPECT_TRUE(says(refused(Device(), *tokens_[0], kGpu), "key is on cuda:0"));
  EXPECT_TRUE(says(refused(kGpu, *caches_[0], Device::cuda(999)), "cuda:999 cannot be used"));
  place(kGpu);
  mapping_->view.data = caches_[0]->view.data;
  EXPECT_TRUE(says(refusal([&] { store_({}); }), "key_cache overlaps slot_mapping"));
}

TEST_F(Slots, AFaultThatNobodyAskedAboutStopsTheNextOperator) {
  make({}, {30});
  place(kGpu);
  store_({.stream = stream_});
  must(cudaStreamSynchronize(stream_));
  make({}, {3});
  place(kGpu);
  EXPECT_TRUE(says(refusal([&] { store_({.stream = stream_}); }), "slot_mapping[0] is 30"));
  EXPECT_TRUE(hold(&Array::before));
  expect_stored();
  check(store_);
}

TEST_F(Slots, WorkKeepsTheStreamsOrderAndHostIndexesAreReadAtOnce) {
  make({}, {0});
  for (int64_t slot = 0; slot < 30; ++slot) {
    slots_ = {slot};
    expect_stored();
  }
  place(kGpu, Small::kHost);
  // The tokens arrive only in the stream's order, and are wiped after the last call.
  Array& keys = *tokens_[0];
  const DeviceArray<std::byte> late(keys.before);
  const auto wipe = [&] {
    must(cudaMemsetAsync(keys.gpu->data(), 0, keys.before.size(), stream_));
  };
  wipe();
  must(cudaStreamSynchronize(stream_));
  must(cudaMemcpyAsync(keys.gpu->data(), late.data(), keys.before.size(), cudaMemcpyDeviceToDevice,
                       stream_));
  for (int64_t call = 0; call < 90; ++call) {
    *static_cast<int64_t*>(mapping_->view.data) = call / 3;
    store_({.stream = stream_});
  }
  wipe();
  *static_cast<int64_t*>(mapping_->view.data) = 0;
  keys.expected.assign(keys.expected.size(), {});
  EXPECT_TRUE(hold(&Array::expected));
}

TEST_F(Slots, IndexesOnTheHostCannotBeCapturedIntoAGraph) {
  make({}, {7, 3});
  ops::synchronize(kGpu, stream_);
  place(kGpu, Small::kHost);
  must(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeGlobal));
  EXPECT_TRUE(says(refusal([&] { store_({.stream = stream_}); }),
                   "being captured into a CUDA graph; pass indexes"));
  cudaGraph_t graph = nullptr;
  must(cudaStreamEndCapture(stream_, &graph));
  must(cudaGraphDestroy(graph));
  EXPECT_TRUE(hold(&Array::before));
}

#ifndef PAGEDKV_EMULATED  // The emulation has no graphs.
TEST_F(Slots, AGraphCanBeCapturedAndReplayed) {
  make({}, {7, 3});
  ops::synchronize(kGpu, stream_);
  place(kGpu);
  must(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeGlobal));
  EXPECT_NO_THROW(store_({.stream = stream_}));
  cudaGraph_t graph = nullptr;
  must(cudaStreamEndCapture(stream_, &graph));
  EXPECT_TRUE(hold(&Array::before));

  cudaGraphExec_t runnable = nullptr;
  must(cudaGraphInstantiate(&runnable, graph, 0));
  slots_ = {7, 11};  // A replay follows the indexes as they are then.
  mapping_->set({1}, &slots_[1]);
  expect_stored();
  must(cudaMemcpyAsync(mapping_->gpu->data(), mapping_->before.data(), mapping_->before.size(),
                       cudaMemcpyHostToDevice, stream_));
  must(cudaGraphLaunch(runnable, stream_));
  EXPECT_TRUE(hold(&Array::expected));
  must(cudaGraphExecDestroy(runnable));
  must(cudaGraphDestroy(graph));
}
#endif

}  // namespace
}  // namespace pagedkv::test

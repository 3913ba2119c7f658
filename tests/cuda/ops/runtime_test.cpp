// What the operators ask of the CUDA runtime, which only the emulation can count and make fail.
#include <cmath>
#include <cstring>
#include <memory>

#include "cuda/ops/fixture.h"
#include "cuda/shim/emulator.h"

namespace pagedkv::test {
namespace {

class Runtime : public OperatorTest {
 protected:
  /// A swap of two blocks.
  void make() {
    src_ = &data(DType::kFloat16, {3, 8});
    dst_ = &data(DType::kFloat16, {3, 8});
    mapping_ = &indexes({2, 0, 0, 1});
    for (int64_t j = 0; j < 8; ++j) {
      dst_->expect({0, j}, *src_, {2, j});
      dst_->expect({1, j}, *src_, {0, j});
    }
  }

  void swap() { ops::swap_blocks(src_->view, dst_->view, mapping_->view, {.stream = stream_}); }

  /// Fails each of the runtime's calls in turn, which must be an Error that a new try mends. Only
  /// the event that ends each of `uploads` may fail in silence, since the work is enqueued by then.
  void fail_each_call(int uploads, const std::function<void()>& prepare,
                      const std::function<void()>& work) {
    int errors = 0;
    int silent = 0;
    prepare();
    work();  // So that every turn below makes the same calls.
    ops::synchronize(kGpu, stream_);
    for (int64_t n = 1;; ++n) {
      SCOPED_TRACE(n);
      prepare();
      emulator::fail_call(n);
      bool threw = false;
      try {
        work();
        ops::synchronize(kGpu, stream_);
      } catch (const Error& error) {
        threw = true;
        EXPECT_TRUE(says(error.what(), "unknown error"));
      }
      if (emulator::fail_call(0)) break;
      EXPECT_EQ(cudaGetLastError(), cudaSuccess) << "the host would take the error for its own";
      ++(threw ? errors : silent);
      if (threw) {
        work();
        ops::synchronize(kGpu, stream_);
      }
      EXPECT_TRUE(hold(&Array::expected));
    }
    EXPECT_GT(errors, 0);
    EXPECT_EQ(silent, uploads);
  }

  Array* src_ = nullptr;
  Array* dst_ = nullptr;
  Array* mapping_ = nullptr;
};

TEST_F(Runtime, AFailedCallOfAMoveIsAnError) {
  make();
  for (const Small small : {Small::kHost, Small::kGpu}) {
    fail_each_call(
        small == Small::kHost ? 1 : 0, [&] { place(kGpu, small); }, [&] { swap(); });
  }
}

TEST_F(Runtime, AFailedCallOfACopyFromTheHostIsAnError) {
  make();
  void* pinned = nullptr;
  must(cudaMallocHost(&pinned, src_->before.size()));
  const std::unique_ptr<void, decltype(&cudaFreeHost)> owner(pinned, &cudaFreeHost);
  std::memcpy(pinned, src_->before.data(), src_->before.size());
  for (void* memory : {pinned, static_cast<void*>(src_->before.data())}) {
    const auto prepare = [&] {
      place(kGpu, Small::kHost);
      src_->view.device = Device();
      src_->view.data = memory;
    };
    fail_each_call(memory == pinned ? 1 : 0, prepare, [&] { swap(); });
  }
}

TEST_F(Runtime, AFailedCallOfAMergeIsAnError) {
  // One part with a weight of 1 among empty ones, too many to pass without an upload.
  const auto scalar = [&](float value, const Ints& shape) -> Array& {
    Array& array = data(DType::kFloat32, shape);
    array.set(Ints(shape.size()), &value);
    return array;
  };
  const Array& part = scalar(3, {1, 1, 1});
  const Array& full = scalar(2, {1, 1});
  const Array& empty = scalar(-INFINITY, {1, 1});
  Array& out = scalar(0, {1, 1, 1});
  Array& lse = scalar(0, {1, 1});
  out.expected = part.before;
  lse.expected = full.before;
  const auto merge = [&] {
    std::vector<TensorView> lses(20, empty.view);
    lses.back() = full.view;
    merge_states(std::vector<TensorView>(20, part.view), lses, out.view, lse.view, stream_);
  };
  fail_each_call(
      1, [&] { place(kGpu); }, merge);
}

TEST_F(Runtime, AWarmCallIsOneLaunchThatNeitherAllocatesNorWaits) {
  make();
  for (const Small small : {Small::kHost, Small::kGpu}) {
    place(kGpu, small);
    swap();
    ops::synchronize(kGpu, stream_);
    const emulator::Counters before = emulator::counters();
    swap();
    const emulator::Counters after = emulator::counters();
    EXPECT_EQ(after.launches - before.launches, 1);
    EXPECT_EQ(after.uploads - before.uploads, small == Small::kHost ? 1 : 0);
    EXPECT_EQ(after.allocations, before.allocations);
    EXPECT_EQ(after.synchronisations, before.synchronisations);
    EXPECT_TRUE(hold(&Array::expected));
  }
}

TEST_F(Runtime, AnotherGpuKeepsItsOwnFaultsAndTheCurrentOneStays) {
  constexpr Device kOther = Device::cuda(1);
  must(cudaSetDevice(1));
  const DeviceArray<int32_t> blocks(std::vector{10, 20, 30});
  const DeviceArray<int32_t> pairs(std::vector{0, 1, 3, 2});
  must(cudaSetDevice(0));

  const auto view = MutableTensorView(blocks.data(), DType::kInt32, {3, 1}).on(kOther);
  ops::swap_blocks(view, view, TensorView(pairs.data(), DType::kInt32, {2, 2}).on(kOther));
  int current = -1;
  must(cudaGetDevice(&current));
  EXPECT_EQ(current, 0);

  must(cudaSetDevice(1));
  EXPECT_EQ(blocks.read(), (std::vector{10, 10, 30}));
  must(cudaSetDevice(0));
  EXPECT_NO_THROW(ops::synchronize(kGpu));
  EXPECT_TRUE(says(refusal([&] { ops::synchronize(kOther); }), "block_mapping[1] has source 3"));
}

}  // namespace
}  // namespace pagedkv::test

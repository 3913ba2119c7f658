// What the back end asks of the CUDA runtime, which only the emulation can count or make fail.
#include <future>
#include <string>

#include "cache/setups.h"
#include "cuda/gpu_case.h"
#include "records/fixtures.h"

namespace pagedkv::test {
namespace {

using emulator::counters;

class Runtime : public testing::Test {
 protected:
  void TearDown() override {
    emulator::fail_call(0);
    emulator::configure({});
  }
};

std::string refusal(const CacheOptions& options) {
  try {
    const Cache cache(options);
  } catch (const InvalidArgument& error) {
    return error.what();
  }
  return "accepted";
}

TEST_F(Runtime, AStepUploadsOnceAndAttendOnlyLaunches) {
  const Layer layer{4, 2, 32, Format::kInt8};
  Layer windowed = layer;
  windowed.window = 20;
  Cache cache({.layers = {layer, windowed, layer}, .memory = 4 * kMiB, .device = "cuda:0"});
  Sequence sequence = cache.sequence();
  constexpr int64_t kTokens = 9;
  Tensor q({kTokens, 4, 32}, Values(kTokens * 4 * 32), DType::kFloat16);
  Tensor kv({kTokens, 2, 32}, Values(kTokens * 2 * 32, 1), DType::kFloat16);
  const MutableTensorView out = q.view();
  const TensorView given = kv.view();

  const emulator::Counters before = counters();
  Step step = cache.step(std::array{Append{&sequence, kTokens}});
  const emulator::Counters begun = counters();
  for (int64_t i = 0; i < 3; ++i) step.attend(i, out, given, given, out);
  step.commit();
  const emulator::Counters after = counters();
  EXPECT_EQ(after.uploads, before.uploads + 1);
  EXPECT_EQ(after.synchronisations, before.synchronisations);
  EXPECT_EQ(after.allocations, begun.allocations);
  EXPECT_GE(after.launches, begun.launches + 6);
  EXPECT_TRUE(agree(q.values(), Values(kTokens * 4 * 32, 1), {1e-3}));
}

TEST_F(Runtime, ACacheWorksOnOnceTheRestOfTheGpuIsTaken) {
  emulator::configure({.processors = 2});
  const Scratch scratch;
  Cache cache({.layers = {{4, 1, 32, Format::kFloat16}}, .memory = 8 * kMiB, .device = "cuda:0"});
  constexpr int64_t kLength = 6000;  // Its record is several times as large as one upload.
  constexpr int64_t kForks = 300;    // Their partial results need several rounds.
  Values ramp;
  for (int64_t i = 0; i < kLength; ++i) ramp.insert(ramp.end(), 32, static_cast<double>(i % 2000));
  Tensor kv({kLength, 1, 32}, ramp, DType::kFloat16);
  Tensor q({kForks, 4, 32}, Values(kForks * 4 * 32), DType::kFloat16);
  Tensor out({kForks, 4, 32}, {}, DType::kFloat32);
  const TensorView context = kv.view();
  const TensorView queries = q.view();
  const MutableTensorView results = out.view();
  const auto rows = [&](int64_t start, int64_t count) {
    TensorView view = context;
    view.data = static_cast<const uint16_t*>(view.data) + start * view.strides[0];
    view.shape[0] = count;
    return view;
  };
  const DeviceArray<std::byte> rest(free_bytes());

  Sequence written = cache.sequence();
  for (int64_t start = 0; start < kLength; start += 1000) {
    Step step = cache.step(std::array{Append{&written, 1000}});
    step.write(0, rows(start, 1000), rows(start, 1000));
    step.commit();
  }
  written.save(scratch / "record");
  const Sequence loaded = cache.load(scratch / "record");
  std::vector<float> keys(ramp.size());
  std::vector<float> values(ramp.size());
  loaded.read(0, {0, kLength}, {keys.data(), DType::kFloat32, {kLength, 1, 32}},
              {values.data(), DType::kFloat32, {kLength, 1, 32}});
  EXPECT_TRUE(agree(Values(values.begin(), values.end()), ramp));

  std::vector<Sequence> forks;
  std::vector<Append> batch;
  forks.reserve(kForks);
  Values means;
  for (int64_t i = 0; i < kForks; ++i) {
    batch.push_back({&forks.emplace_back(loaded.fork(64)), 1});
    means.insert(means.end(), size_t{4} * 32, (63.0 * 64 / 2 + static_cast<double>(i)) / 65);
  }
  Step step = cache.step(batch);
  const int64_t launches = counters().launches;
  step.attend(0, queries, rows(0, kForks), rows(0, kForks), results);
  EXPECT_GT(counters().launches, launches + 4);
  step.commit();
  EXPECT_TRUE(agree(out.values(), means, {1e-4}));
}

TEST_F(Runtime, AnUploadWaitsForRoomRatherThanAllocate) {
  Cache cache({.layers = {{1, 1, 8, Format::kFloat16}}, .memory = 128 * kMiB, .device = "cuda:0"});
  Sequence sequence = cache.sequence();
  const size_t before = free_bytes();
  const int64_t waits = counters().synchronisations;
  for (int i = 0; i < 8; ++i) cache.step(std::array{Append{&sequence, 15000}}).abort();
  EXPECT_EQ(free_bytes(), before);
  EXPECT_GT(counters().synchronisations, waits);
}

TEST_F(Runtime, ALargerPlanDoesNotWaitForTheGpu) {
  Cache cache({.layers = {{1, 1, 8, Format::kFloat16}}, .memory = kMiB, .device = "cuda:0"});
  Sequence sequence = cache.sequence();
  cache.step(std::array{Append{&sequence, 1}}).abort();
  must(cudaDeviceSynchronize());
  const emulator::Counters before = counters();
  const size_t free = free_bytes();
  const Step step = cache.step(std::array{Append{&sequence, 15000}});
  EXPECT_LT(free_bytes(), free);
  EXPECT_EQ(counters().synchronisations, before.synchronisations);
}

TEST_F(Runtime, EveryFailingCallIsAnErrorOrHarmlessAndLeaksNothing) {
  const Scratch scratch;
  CacheOptions options = on_test_device(recurrent(/*rewind=*/4));
  Tensor x({3, 1, 8}, Random(1).values(24), DType::kFloat16);
  Tensor q({3, 2, 8}, Random(2).values(48), DType::kFloat16);
  Tensor states({3, 2, 3}, Random(3).values(18));
  const std::array<int64_t, 3> parents = {-1, 0, 0};
  const std::array<int64_t, 2> path = {0, 2};
  const TensorView kv = x.view();
  const TensorView queries = q.view();
  const TensorView state = states.view();
  const auto history = [&](const MutableTensorView& out) {
    Cache cache(options);
    Sequence sequence = cache.sequence();
    for (int i = 0; i < 2; ++i) {
      const Sequence holder = sequence.fork();
      Step step = cache.step(std::array{Append{&sequence, 3, {}, parents}}, {.per_token = true});
      step.attend(0, queries, kv, kv, out);
      step.set_state(0, state);
      step.commit(std::array{Accept{&sequence, path}});
    }
    sequence.save(scratch / "first");
    cache.load(scratch / "first").save(scratch / "second");
    return read_file(scratch / "second");
  };
  Tensor expected({3, 2, 8}, {}, DType::kFloat16);
  const std::string record = history(expected.view());

  int64_t errors = 0;
  for (int64_t call = 1, reached = 1; reached != 0; ++call) {
    SCOPED_TRACE(call);
    Tensor out({3, 2, 8}, {}, DType::kFloat16);
    const MutableTensorView view = out.view();
    const int64_t live = counters().live;
    emulator::fail_call(call);
    std::optional<std::string> result;
    try {
      result = history(view);
    } catch (const Error&) {
      ++errors;
    }
    reached = emulator::fail_call(0) ? 0 : 1;
    if (result) {
      EXPECT_EQ(*result, record);
      EXPECT_EQ(out.values(), expected.values());
    }
    EXPECT_EQ(counters().live, live);
    EXPECT_EQ(cudaGetLastError(), cudaSuccess);
  }
  EXPECT_GT(errors, 50);
}

TEST_F(Runtime, AStepThatFailsLeavesItsSequenceWhole) {
  Harness harness(plain());
  Twin twin = harness.filled(6);
  const Twin holder = twin.fork();
  Tensor x({3, 1, 8}, Values(24, 7));
  const TensorView kv = x.view();
  const std::array<int64_t, 3> parents = {-1, 0, 0};
  const std::array<int64_t, 2> path = {0, 2};
  const auto before = figures(harness.cache());
  for (int64_t call = 1;; ++call) {
    SCOPED_TRACE(call);
    emulator::fail_call(call);
    try {
      Step step = harness.cache().step(std::array{Append{&twin.real, 3, {}, parents}});
      for (const int64_t layer : {0, 1}) step.write(layer, kv, kv);
      step.commit(std::array{Accept{&twin.real, path}});
    } catch (const Error&) {
      EXPECT_EQ(figures(harness.cache()), before);
      harness.check(twin);
      continue;
    }
    EXPECT_GT(call, 10);
    break;
  }
}

TEST_F(Runtime, TheSecondGpuIsUsedAndTheCurrentOneKept) {
  CacheOptions options = one_layer({1, 1, 8, Format::kFloat32});
  options.device = "cuda:1";
  must(cudaSetDevice(1));
  const DeviceArray<float> x(std::vector<float>(8, 3));
  const DeviceArray<float> y(8);
  must(cudaSetDevice(0));
  const auto view = [](const DeviceArray<float>& array) {
    return MutableTensorView(array.data(), DType::kFloat32, {1, 1, 8}).on(Device::cuda(1));
  };
  {
    Cache cache(options);
    Sequence sequence = cache.sequence();
    cache.step(std::array{Append{&sequence, 1}}).attend(0, view(x), view(x), view(x), view(y));
  }
  int current = -1;
  must(cudaGetDevice(&current));
  EXPECT_EQ(current, 0);
  EXPECT_EQ(y.read(), std::vector<float>(8, 3));
}

TEST_F(Runtime, NoThreadOpensAContextOnAGpuThatIsNotUsed) {
  const Scratch scratch;
  const auto store = std::make_shared<MemoryStore>();
  CacheOptions options = one_layer({1, 1, 8, Format::kFloat32});
  options.device = "cuda:1";
  options.model_id = "model";
  options.stores = {store};
  const std::vector<Token> prompt = iota(200);
  emulator::forget_context(0);
  // Every thread begins on GPU 0, whichever its parent has selected.
  const auto on_new_thread = [](const auto& work) { std::async(std::launch::async, work).get(); };
  std::optional<Cache> cache;
  on_new_thread([&] {
    must(cudaSetDevice(1));
    const DeviceArray<float> x(std::vector<float>(prompt.size() * 8, 3));
    const auto kv = TensorView(x.data(), DType::kFloat32, {200, 1, 8}).on(Device::cuda(1));
    Sequence sequence = cache.emplace(options).sequence();
    Step step = cache->step(std::array{Append{&sequence, 200, prompt}});
    step.write(0, kv, kv);
    step.commit();
    cache->flush();
  });
  EXPECT_GT(store->puts, 0);
  EXPECT_FALSE(emulator::has_context(0)) << "after writing to the store";

  emulator::forget_context(0);
  on_new_thread([&] { cache.reset(); });
  EXPECT_FALSE(emulator::has_context(0)) << "after a cache's destructor";

  emulator::forget_context(0);
  on_new_thread([&] {
    Cache reader(options);
    const Sequence sequence = reader.sequence(prompt);
    EXPECT_GE(sequence.length(), 192);
    sequence.save(scratch / "record");
    ops::synchronize(Device::cuda(1));
  });
  EXPECT_FALSE(emulator::has_context(0)) << "after a thread that selected no GPU";
}

TEST_F(Runtime, SmallerGpusGetTilingsThatFit) {
  for (const emulator::Gpu gpu : {emulator::Gpu::kA100, emulator::Gpu::kConsumer}) {
    emulator::configure({.gpu = gpu});
    for (const Format format : {Format::kFloat16, Format::kInt8}) {
      for (const int64_t dim : {128, 256, 576}) {
        SCOPED_TRACE(testing::Message() << static_cast<int>(format) << ", " << dim);
        const ExpectTensorCores used;
        Harness harness(one_layer({.query_heads = 17,
                                   .kv_heads = 1,
                                   .head_dim = dim,
                                   .format = format,
                                   .value_dim = std::min<int64_t>(dim, 512),
                                   .latent = dim == 576}));
        Twin twin = harness.filled(2);
        harness.run({{&twin, 1}});
      }
    }
  }
}

TEST_F(Runtime, WhatAGpuCannotDoIsRefusedByName) {
  const auto says = [](const CacheOptions& options, const std::string& words) {
    EXPECT_NE(refusal(options).find(words), std::string::npos) << refusal(options);
  };
  const CacheOptions good = one_layer({1, 1, 8, Format::kFloat16});
  CacheOptions options = good;
  options.device = "cuda:2";
  says(options, "finds 2 GPUs");
  options = good;
  options.memory = kMiB * kMiB;
  says(options, "give less");
  options.memory = static_cast<int64_t>(free_bytes()) - kMiB;
  says(options, "for plans and partial results; give less");
  options = good;
  options.spill = {testing::TempDir(), kMiB};
  says(options, "spill");
  says(one_layer({1, 1, 1025, Format::kFloat16}), "1024 is the most");
  emulator::configure({.gpu = emulator::Gpu::kTuring});
  says(good, "compute capability 7");
}

}  // namespace
}  // namespace pagedkv::test

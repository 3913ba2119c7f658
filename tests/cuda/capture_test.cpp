// The application captures a graph on a stream of its own while a cache works on others. In global
// mode, which is torch's default, one allocation, query or wait on any thread ruins the capture.
#include <functional>
#include <future>
#include <mutex>
#include <optional>
#include <string>

#include "cache/setups.h"
#include "cuda/gpu_case.h"
#include "records/fixtures.h"

namespace pagedkv::test {
namespace {

/// Runs `work` during a capture in global mode, and returns how the capture ended.
cudaError_t capture_around(const std::function<void()>& work) {
  const OwnedStream stream = independent_stream();
  must(cudaStreamBeginCapture(stream.get(), cudaStreamCaptureModeGlobal));
  EXPECT_NO_THROW(work());
  cudaGraph_t graph = nullptr;
  const cudaError_t status = cudaStreamEndCapture(stream.get(), &graph);
  if (status == cudaSuccess) must(cudaGraphDestroy(graph));
  static_cast<void>(cudaGetLastError());
  return status;
}

void on_another_thread(const std::function<void()>& work) {
  std::async(std::launch::async, work).get();
}

// On a GPU, this checks the rule that the emulation follows.
TEST(Capture, IsRuinedByAnotherThreadUnlessThatIsRelaxed) {
  const auto allocate_in = [](cudaStreamCaptureMode mode, cudaError_t expected) {
    void* memory = nullptr;
    const cudaError_t ending = capture_around([&] {
      on_another_thread([&] {
        must(cudaThreadExchangeStreamCaptureMode(&mode));
        EXPECT_EQ(cudaMalloc(&memory, 16), expected);
      });
    });
    must(cudaFree(memory));
    return ending;
  };
  EXPECT_EQ(allocate_in(cudaStreamCaptureModeGlobal, cudaErrorStreamCaptureUnsupported),
            cudaErrorStreamCaptureInvalidated);
  EXPECT_EQ(allocate_in(cudaStreamCaptureModeRelaxed, cudaSuccess), cudaSuccess);
}

TEST(Capture, SurvivesTheWriterOfAStore) {
  const auto store = std::make_shared<MemoryStore>();
  std::promise<void> arrived;
  std::promise<void> capturing;
  std::once_flag first_put;
  store->before = [&](const std::string& call) {
    if (call != "put") return;
    std::call_once(first_put, [&] {
      arrived.set_value();
      capturing.get_future().wait();
    });
  };
  CacheOptions options = mixed(/*with_states=*/true, /*rewind=*/2);
  options.model_id = "model";
  options.stores = {store};
  Harness harness(options);
  const auto write = [&](const std::vector<Token>& prompt) {
    Twin twin = harness.sequence();
    harness.fill({{.twin = &twin, .tokens = prompt}});
  };
  // The first prompt holds the writer in the store, so it copies the second during the capture.
  write(iota(70, 1000));
  arrived.get_future().wait();
  write(iota(130));
  const cudaError_t ending = capture_around([&] {
    capturing.set_value();
    harness.cache().flush();
  });
  EXPECT_EQ(ending, cudaSuccess);
  EXPECT_EQ(harness.cache().stats().store_errors, 0);

  Harness reader(options);
  const Twin twin = reader.sequence(iota(131));
  EXPECT_EQ(twin.length(), 130);
  reader.check(twin);
}

TEST(Capture, SurvivesStepsAndRecordsOnAnyThread) {
  const Scratch scratch;
  const OwnedStream stream = independent_stream();
  Cache cache(one_layer({1, 1, 8, Format::kFloat32}));
  const DeviceArray<float> x(std::vector<float>(8, 3));
  const auto view = MutableTensorView(x.data(), DType::kFloat32, {1, 1, 8}).on(Device::cuda(0));
  const auto work = [&] {
    Sequence sequence = cache.sequence();
    Step step = cache.step(std::array{Append{&sequence, 1}}, {.stream = stream.get()});
    step.write(0, view, view);
    step.commit();
    sequence.save(scratch / "record");
    std::vector<float> key(8);
    std::vector<float> value(8);
    cache.load(scratch / "record")
        .read(0, {0, 1}, {key.data(), DType::kFloat32, {1, 1, 8}},
              {value.data(), DType::kFloat32, {1, 1, 8}});
    EXPECT_EQ(value, std::vector<float>(8, 3));
  };
  EXPECT_EQ(capture_around(work), cudaSuccess);
  EXPECT_EQ(capture_around([&] { on_another_thread(work); }), cudaSuccess);
}

// A garbage collector can end a cache at any moment.
TEST(Capture, SurvivesTheEndOfAStepAndOfItsCache) {
  const OwnedStream stream = independent_stream();
  std::optional<Cache> cache(one_layer({1, 1, 8, Format::kFloat32}));
  std::optional<Sequence> sequence(cache->sequence());
  std::optional<Step> step(
      cache->step(std::array{Append{&*sequence, 1}}, {.stream = stream.get()}));
  const cudaError_t ending = capture_around([&] {
    step.reset();
    sequence.reset();
    cache.reset();
  });
  EXPECT_EQ(ending, cudaSuccess);
}

TEST(Capture, TheThreadKeepsItsMode) {
  on_another_thread([] {
    cudaStreamCaptureMode mode = cudaStreamCaptureModeThreadLocal;
    must(cudaThreadExchangeStreamCaptureMode(&mode));
    {
      Cache cache(one_layer({1, 1, 8, Format::kFloat32}));
      Sequence sequence = cache.sequence();
      const std::array batch{Append{&sequence, 1}};
      cache.step(batch).abort();
      EXPECT_THROW(cache.step(batch, {.stream = cudaStreamPerThread}).abort(), InvalidArgument);
    }
    must(cudaThreadExchangeStreamCaptureMode(&mode));
    EXPECT_EQ(mode, cudaStreamCaptureModeThreadLocal);
  });
}

}  // namespace
}  // namespace pagedkv::test

// Work that is still queued when the host goes on. The emulation runs a stream only when something
// waits for it, so a missing dependency always shows there.
#include "cuda/gpu_case.h"
#include "records/fixtures.h"
#include "support/harness.h"

namespace pagedkv::test {
namespace {

constexpr int64_t kDim = 8;
constexpr int64_t kPage = 4;

Cache cache_of(int64_t pages) {
  CacheOptions options = one_layer({1, 1, kDim, Format::kFloat32}, kPage);
  options.memory = pages * kPage * 2 * kDim * 4;
  return Cache(options);
}

/// One token whose key is zero and whose value is `value` everywhere. So attention is the mean.
struct Entry {
  explicit Entry(float value) : v(std::vector(kDim, value)) {}

  void enqueue(Cache& cache, Sequence& sequence, Stream stream) const {
    Step step = cache.step(std::array{Append{&sequence, 1}}, {.stream = stream});
    step.attend(0, view(zeros), view(zeros), view(v), view(out));
    step.commit();
  }

  static MutableTensorView view(const DeviceArray<float>& array) {
    return MutableTensorView(array.data(), DType::kFloat32, {1, 1, kDim}).on(Device::cuda(0));
  }

  DeviceArray<float> zeros{std::vector<float>(kDim)};
  DeviceArray<float> v;
  DeviceArray<float> out{std::vector<float>(kDim, -1)};
};

class Streams : public testing::Test {
 protected:
  OwnedStream first_ = independent_stream();
  OwnedStream second_ = independent_stream();
  Entry two_{2};
  Entry six_{6};
  Entry ten_{10};
};

TEST_F(Streams, AStepSeesWhatAnotherStreamWrote) {
  Cache cache = cache_of(4);
  Sequence parent = cache.sequence();
  two_.enqueue(cache, parent, first_.get());
  Sequence child = parent.fork();
  ten_.enqueue(cache, parent, first_.get());
  six_.enqueue(cache, child, second_.get());
  EXPECT_EQ(six_.out.read(second_.get())[0], 4);
  EXPECT_EQ(ten_.out.read(first_.get())[0], 6);
}

TEST_F(Streams, APageIsReusedOnlyAfterTheWorkThatReadsIt) {
  Cache cache = cache_of(1);
  Sequence sequence = cache.sequence();
  two_.enqueue(cache, sequence, first_.get());
  must(cudaStreamSynchronize(first_.get()));
  six_.enqueue(cache, sequence, first_.get());
  sequence = cache.sequence();
  ten_.enqueue(cache, sequence, second_.get());
  EXPECT_EQ(ten_.out.read(second_.get())[0], 10);
  EXPECT_EQ(six_.out.read(first_.get())[0], 4);
}

TEST_F(Streams, AnAbortedStepCannotWriteOverALaterOne) {
  Cache cache = cache_of(1);
  Sequence sequence = cache.sequence();
  cache.step(std::array{Append{&sequence, 1}}, {.stream = first_.get()})
      .write(0, Entry::view(two_.zeros), Entry::view(two_.v));
  six_.enqueue(cache, sequence, second_.get());
  must(cudaStreamSynchronize(second_.get()));
  must(cudaStreamSynchronize(first_.get()));
  ten_.enqueue(cache, sequence, second_.get());
  EXPECT_EQ(ten_.out.read(second_.get())[0], 8);
}

TEST_F(Streams, ReadsAndSavesWaitForEarlierSteps) {
  Cache cache = cache_of(4);
  Sequence sequence = cache.sequence();
  two_.enqueue(cache, sequence, first_.get());
  sequence.read(0, {0, 1}, Entry::view(six_.out), Entry::view(ten_.out), second_.get());
  EXPECT_EQ(ten_.out.read(second_.get())[0], 2);

  six_.enqueue(cache, sequence, first_.get());
  std::array<float, kDim> key{};
  std::array<float, kDim> value{};
  sequence.read(0, {1, 2}, {key.data(), DType::kFloat32, {1, 1, kDim}},
                {value.data(), DType::kFloat32, {1, 1, kDim}});
  EXPECT_EQ(value[0], 6);

  ten_.enqueue(cache, sequence, first_.get());
  const Scratch scratch;
  sequence.save(scratch / "record");
  Sequence loaded = cache.load(scratch / "record");
  two_.enqueue(cache, loaded, second_.get());
  EXPECT_EQ(two_.out.read(second_.get())[0], 5);
}

TEST_F(Streams, OpenStepsTakeTurnsWithTheMemoryForPartialResults) {
  constexpr int64_t kLength = 1023;  // Long enough to be split.
  Cache cache = cache_of(kLength);
  const DeviceArray<float> zeros{std::vector<float>(kLength * kDim)};
  const auto context =
      TensorView(zeros.data(), DType::kFloat32, {kLength, 1, kDim}).on(Device::cuda(0));
  Sequence parent = cache.sequence();
  Step filling = cache.step(std::array{Append{&parent, kLength}});
  filling.write(0, context, context);
  filling.commit();
  Sequence child = parent.fork();
  Step one = cache.step(std::array{Append{&parent, 1}}, {.stream = first_.get()});
  Step other = cache.step(std::array{Append{&child, 1}}, {.stream = second_.get()});
  const TensorView zero = Entry::view(two_.zeros);
  one.attend(0, zero, zero, Entry::view(two_.v), Entry::view(two_.out));
  other.attend(0, zero, zero, Entry::view(six_.v), Entry::view(six_.out));
  EXPECT_FLOAT_EQ(six_.out.read(second_.get())[0], 6.0F / 1024);
  // The host waits only for the second stream.
  EXPECT_FLOAT_EQ(two_.out.read(second_.get())[0], 2.0F / 1024);
}

TEST_F(Streams, TheHostMayRunFarAhead) {
  Cache cache = cache_of(40);
  Sequence sequence = cache.sequence();
  for (int i = 0; i < 150; ++i) (i < 50 ? ten_ : two_).enqueue(cache, sequence, first_.get());
  EXPECT_NEAR(two_.out.read(first_.get())[0], (50 * 10 + 100 * 2) / 150.0, 1e-5);
}

TEST_F(Streams, WorkOutlivesItsCache) {
  {
    Cache cache = cache_of(1);
    Sequence sequence = cache.sequence();
    six_.enqueue(cache, sequence, first_.get());
  }
  EXPECT_EQ(six_.out.read(first_.get())[0], 6);
}

TEST_F(Streams, GraphCaptureAndThePerThreadStreamAreRefused) {
  Cache cache = cache_of(1);
  Sequence sequence = cache.sequence();
  EXPECT_THROW(two_.enqueue(cache, sequence, cudaStreamPerThread), InvalidArgument);
  must(cudaStreamBeginCapture(first_.get(), cudaStreamCaptureModeRelaxed));
  EXPECT_THROW(two_.enqueue(cache, sequence, first_.get()), InvalidArgument);
  cudaGraph_t graph = nullptr;
  must(cudaStreamEndCapture(first_.get(), &graph));
  must(cudaGraphDestroy(graph));
  six_.enqueue(cache, sequence, first_.get());
  EXPECT_EQ(six_.out.read(first_.get())[0], 6);
}

TEST_F(Streams, TensorsOnAnotherDeviceOrOutOfAlignmentAreRefused) {
  Cache cache = cache_of(1);
  Sequence sequence = cache.sequence();
  Step step = cache.step(std::array{Append{&sequence, 1}});
  const MutableTensorView good = Entry::view(two_.v);
  MutableTensorView shifted = good;
  shifted.data = static_cast<std::byte*>(good.data) + 1;
  for (const MutableTensorView& bad : {good.on({}), good.on(Device::cuda(1)), shifted}) {
    EXPECT_THROW(step.write(0, good, bad), InvalidArgument);
    EXPECT_THROW(step.attend(0, bad, good, good, Entry::view(two_.out)), InvalidArgument);
    EXPECT_THROW(step.attend(0, good, good, good, bad), InvalidArgument);
  }
  EXPECT_TRUE(step.is_open());
}

}  // namespace
}  // namespace pagedkv::test

// Attention on an engine's blocks, called directly and replayed from CUDA graphs.
#include <cmath>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "cuda/ops/engine.h"
#include "cuda/ops/fixture.h"

namespace pagedkv::test {
namespace {

using Batch = std::vector<Growth>;

constexpr ops::PlanOptions kRefillable{.max_tokens = Engine::kRows, .max_blocks = 4000};

Batch long_context() { return {{2300}}; }

/// They differ in every count that a launch could depend on.
std::vector<Batch> batches() {
  Batch sharing(12, {140, 1, 4});
  sharing[0].shared = 0;
  sharing[1].shared = sharing[2].shared = 8;
  const Batch mixed = {{0, 18}, {70}, {9, 0}, {33, 3}};
  const Batch drafts = {{700, 5}, {600, 5}, {500, 5}, {300}, {290}};
  return {{{5}}, long_context(), Batch(Engine::kRows, {20}), {}, mixed, sharing, drafts};
}

class Attention : public OperatorTest {
 protected:
  Engine engine_;
};

TEST_F(Attention, GivesTheDefinitionOnTensorCores) {
  const ExpectTensorCores used;
  for (const Batch& batch : batches()) {
    engine_.prepare(batch);
    engine_.enqueue(engine_.plan());
    EXPECT_TRUE(engine_.is_right()) << batch.size() << " requests";
  }
}

TEST_F(Attention, APlanServesAStreamThatHasNotWaitedForItsUpload) {
  engine_.prepare(long_context());
  const ops::AttentionPlan plan = engine_.plan();
  engine_.enqueue(plan, Engine::kRows, Engine::kBlocks, stream_);
  engine_.enqueue(plan);
  EXPECT_TRUE(engine_.is_right());
  must(cudaStreamSynchronize(stream_));
}

TEST_F(Attention, WorkOutlivesItsPlanAndAPlanItsStream) {
  engine_.prepare(long_context());
  Engine other;
  other.prepare({{3}});
  must(cudaDeviceSynchronize());
  {
    const ops::AttentionPlan plan = engine_.plan();
    engine_.enqueue(plan, Engine::kRows, Engine::kBlocks, independent_stream().get());
  }
  // This one would take the memory of the first plan, if that passed for idle.
  other.enqueue(other.plan());
  EXPECT_TRUE(other.is_right());
  must(cudaDeviceSynchronize());
  EXPECT_TRUE(engine_.is_right());
}

TEST_F(Attention, TablesOnTheGpuAreReadAfterTheWorkThatWritesThem) {
  engine_.prepare({{40, 2}, {17}});
  const auto on_gpu = [&](const Ints& items, const DeviceArray<int64_t>& to,
                          std::initializer_list<int64_t> shape) {
    must(cudaMemcpyAsync(to.data(), items.data(), items.size() * sizeof(int64_t),
                         cudaMemcpyHostToDevice, stream_));
    return TensorView(to.data(), DType::kInt64, shape).on(kGpu);
  };
  const DeviceArray<int64_t> starts(3);
  const DeviceArray<int64_t> lengths(2);
  const DeviceArray<int64_t> tables(2 * Engine::kBlocks);
  engine_.enqueue(ops::plan_attention(on_gpu(engine_.starts, starts, {3}),
                                      on_gpu(engine_.lengths, lengths, {2}),
                                      on_gpu(engine_.tables, tables, {2, Engine::kBlocks}),
                                      Engine::kBlockSize, {.stream = stream_}));
  EXPECT_TRUE(engine_.is_right());
}

class Graphs : public OperatorTest {
 protected:
  void SetUp() override {
    OperatorTest::SetUp();
#ifdef PAGEDKV_EMULATED
    emulator::configure({.processors = 1});  // Small batches then outgrow the captured grids.
#endif
    engine_.prepare({});
    plan_ = engine_.plan(kRefillable);
    ops::synchronize(kGpu, engine_.stream.get());
  }

  void TearDown() override {
    OperatorTest::TearDown();
#ifdef PAGEDKV_EMULATED
    emulator::configure({});
#endif
  }

  ops::AttentionPlan& plan() { return plan_.value(); }

  Graph capture(int64_t rows = Engine::kRows, int64_t blocks = Engine::kBlocks) {
    return {engine_.stream.get(), [&] { engine_.enqueue(plan(), rows, blocks); }};
  }

  void replay(const Graph& graph, const Batch& batch) {
    engine_.prepare(batch);
    engine_.refill(plan());
    graph.launch();
  }

  /// The refusal of `body` in a capture, which must stay intact.
  std::string refusal_in_capture(const std::function<void()>& body) {
    std::string message;
    const Graph graph(engine_.stream.get(), [&] { message = refusal(body); });
    return message;
  }

  Engine engine_;
  std::optional<ops::AttentionPlan> plan_;
};

TEST_F(Graphs, ReplayRightlyAfterEachRefillWithTheBitsOfADirectCall) {
  const Graph graph = capture();
  for (const Batch& batch : batches()) {
    SCOPED_TRACE(testing::Message() << batch.size() << " requests");
    replay(graph, batch);
    EXPECT_TRUE(engine_.is_right());
    const Values replayed = engine_.output();
    engine_.enqueue(engine_.plan());
    EXPECT_EQ(engine_.output(), replayed);
    engine_.enqueue(plan());
    EXPECT_EQ(engine_.output(), replayed);
  }
}

TEST_F(Graphs, TakeMoreJobsThanTokensWherePrefixesAreShared) {
  replay(capture(4), {{200}, {200, 1, 12}, {200, 1, 8}, {200, 1, 4}});
  EXPECT_TRUE(engine_.is_right());
}

TEST_F(Graphs, ARefillWaitsForTheReplayBeforeIt) {
  const Graph graph = capture();
  replay(graph, long_context());
  const Ints none{0};
  const TensorView empty(none.data(), DType::kInt64, {0});
  plan().refill({none.data(), DType::kInt64, {1}}, empty, empty, {.stream = engine_.stream.get()});
  graph.launch();
  EXPECT_TRUE(engine_.is_right());
}

TEST_F(Graphs, AHiddenValueThatIsNotFiniteStaysHidden) {
  const Graph graph = capture();
  engine_.prepare({{40, 7}, {30, 7}, {0, 9}});
  engine_.set_new_value(22, NAN);
  engine_.refill(plan());
  graph.launch();
  EXPECT_TRUE(engine_.is_right());
}

TEST_F(Graphs, OfSeveralSizesShareAPlanAndReportABatchThatIsTooLarge) {
  const Graph small = capture(2);
  const Graph large = capture();
  replay(small, {{300}, {40}});
  EXPECT_TRUE(engine_.is_right());

  replay(small, {{300}, {40}, {7}});
  EXPECT_TRUE(says(refusal([&] { ops::synchronize(kGpu, engine_.stream.get()); }),
                   "paged_attention: the plan was refilled with 3 tokens, but q had 2 rows"));
  const Values untouched(engine_.expected().size(), Engine::kUntouched);
  EXPECT_EQ(engine_.output(), untouched);
  large.launch();
  EXPECT_TRUE(engine_.is_right());
}

TEST_F(Graphs, ReportABlockThatTheirCachesLackAtTheNextRefill) {
  replay(capture(Engine::kRows, 5), long_context());
  EXPECT_EQ(engine_.output(), Values(engine_.expected().size(), Engine::kUntouched));
  EXPECT_TRUE(says(refusal([&] { engine_.refill(plan()); }),
                   "in block_tables, but the graph was captured with 5 blocks"));
}

TEST_F(Graphs, ARefusedRefillLeavesThePlanAsItWas) {
  const Graph graph = capture();
  engine_.prepare({{50, 2}});
  engine_.refill(plan());
  const Ints starts = std::exchange(engine_.starts, {0, Engine::kRows + 1});
  EXPECT_TRUE(says(refusal([&] { engine_.refill(plan()); }), "but max_tokens is 24"));
  engine_.starts = starts;
  graph.launch();
  EXPECT_TRUE(engine_.is_right());
}

TEST_F(Graphs, KeepTheirPlanUntilTheirLastLaunchIsDone) {
  {
    const Graph graph = capture();
    engine_.prepare(long_context());
    engine_.refill(plan());
    plan_.reset();
    ops::synchronize(kGpu, stream_);
    graph.launch();
  }
  ops::synchronize(kGpu, stream_);
  EXPECT_TRUE(engine_.is_right());
}

TEST_F(Graphs, RefuseWhatAReplayCouldNotRepeat) {
  engine_.enqueue(plan());
  EXPECT_TRUE(says(refusal_in_capture([&] { engine_.refill(plan()); }), "outside the graph"));
  EXPECT_TRUE(says(refusal_in_capture([&] { engine_.enqueue(engine_.plan()); }),
                   "make the plan with max_tokens and max_blocks"));
}

#ifndef PAGEDKV_EMULATED
TEST_F(Graphs, TakeMoreBlocksThanARealGpuRunsAtOnce) {
  Batch batch(Engine::kRows, {.before = 2304, .shared = 144, .begins_apart = true});
  batch[0].shared = 0;
  replay(capture(), batch);
  EXPECT_TRUE(engine_.is_right());
}
#else
TEST_F(Graphs, TheLargestRefillAllocatesNoMemory) {
  constexpr int64_t kBlocks = 100'000;
  ops::AttentionPlan large = engine_.plan({.max_tokens = 1, .max_blocks = kBlocks});
  engine_.enqueue(large);
  const Ints starts{0, 1};
  const Ints length{kBlocks * Engine::kBlockSize};
  const Ints table(kBlocks);
  ops::synchronize(kGpu, engine_.stream.get());
  const int64_t before = emulator::counters().allocations;
  large.refill({starts.data(), DType::kInt64, {2}}, {length.data(), DType::kInt64, {1}},
               {table.data(), DType::kInt64, {1, kBlocks}}, {.stream = engine_.stream.get()});
  EXPECT_EQ(emulator::counters().allocations, before);
}

TEST_F(Graphs, GiveTheirPlansMemoryBack) {
  const size_t before = free_bytes();
  {
    const Graph graph = capture();
    plan_.reset();
    ops::synchronize(kGpu, stream_);
    EXPECT_LT(free_bytes(), before);
  }
  ops::synchronize(kGpu, stream_);
  EXPECT_EQ(free_bytes(), before);
}

TEST_F(Graphs, OnceWarmNeitherAllocateNorWait) {
  const Graph graph = capture();
  for (int turn = 0; turn < 2; ++turn) {
    engine_.prepare(turn == 0 ? Batch{{5}} : long_context());
    const emulator::Counters before = emulator::counters();
    engine_.refill(plan());
    graph.launch();
    if (turn == 0) continue;
    EXPECT_EQ(emulator::counters().allocations, before.allocations);
    EXPECT_EQ(emulator::counters().synchronisations, before.synchronisations);
  }
}
#endif

}  // namespace
}  // namespace pagedkv::test

// A small engine that owns float16 blocks on a GPU, and what plain attention makes of its steps.
#pragma once

#include <gtest/gtest.h>
#include <pagedkv/pagedkv.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "cuda/gpu_case.h"
#include "support/numbers.h"

namespace pagedkv::test {

/// A request has `before` tokens and brings `count` more. Its first `shared` blocks are those of
/// the batch's first request, except that one which `begins_apart` has a first block of its own.
struct Growth {
  int64_t before = 0;
  int64_t count = 1;
  int64_t shared = 0;
  bool begins_apart = false;
};

class Engine {
 public:
  static constexpr int64_t kBlockSize = 16;
  static constexpr int64_t kBlocks = 200;
  static constexpr int64_t kRows = 24;
  static constexpr int64_t kKvHeads = 2;
  static constexpr int64_t kHeads = 8;
  static constexpr int64_t kDim = 32;
  static constexpr double kUntouched = 77;

  Engine();

  /// Makes a batch on random blocks, and sends its inputs to the tensors that every step uses.
  void prepare(const std::vector<Growth>& batch);

  [[nodiscard]] ops::AttentionPlan plan(ops::PlanOptions options = {}) const;
  void refill(ops::AttentionPlan& plan) const;

  /// Writes the new tokens and attends, with the first `rows` rows and `blocks` blocks.
  void enqueue(const ops::AttentionPlan& plan, int64_t rows = kRows, int64_t blocks = kBlocks,
               Stream on = nullptr) const;

  /// Waits for `stream`. Rows of the output that nothing wrote hold `kUntouched`.
  [[nodiscard]] Values output() const;
  [[nodiscard]] Values expected() const;
  /// `output` is `expected`, within what tensor cores round.
  [[nodiscard]] testing::AssertionResult is_right() const;

  /// Changes a value of a new token, before the step runs.
  void set_new_value(int64_t token, double value);

  OwnedStream stream = independent_stream();
  std::vector<int64_t> starts;
  std::vector<int64_t> lengths;
  std::vector<int64_t> tables;  // [request][kBlocks]

 private:
  /// A float16 tensor on the GPU, with its contents on the host too.
  struct Halves {
    Halves(int64_t count, Random& random);
    void send() const;

    Values values;
    DeviceArray<uint16_t> gpu;
  };

  [[nodiscard]] int64_t slot(size_t request, int64_t position) const;

  Random random_{1};
  Halves keys_;  // On the host, these two hold the new tokens as soon as they are prepared.
  Halves values_;
  Halves q_;
  Halves k_;
  Halves v_;
  Halves out_;
  DeviceArray<int64_t> slots_{kRows};
  std::vector<int64_t> host_slots_;
};

/// What `enqueue` puts on `stream`, captured in the mode that torch uses.
class Graph {
 public:
  Graph(Stream stream, const std::function<void()>& enqueue);

  void launch() const { must(cudaGraphLaunch(graph_.get(), stream_)); }

 private:
  Stream stream_;
  std::unique_ptr<CUgraphExec_st, decltype(&cudaGraphExecDestroy)> graph_{nullptr,
                                                                          &cudaGraphExecDestroy};
};

}  // namespace pagedkv::test

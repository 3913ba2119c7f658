// Drives a cache and the model together. Every result is compared on the way, and a difference
// fails the running test. So does a broken invariant, which is looked for after every operation.
//
// As in a real model, the inputs of a token depend on its scope and on everything before it, and
// on the rest of its bidirectional range. So a page that is shared, reused or kept by mistake shows
// as a wrong value.
#pragma once

#include <pagedkv/pagedkv.h>

#include <atomic>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "support/invariants.h"
#include "support/model.h"
#include "support/numbers.h"
#include "support/tensor.h"

namespace pagedkv::test {

inline constexpr int64_t kMiB = int64_t{1} << 20;

/// A token with this id has NaN keys, and values that are NaN or infinite.
inline constexpr Token kPoison = -666;

/// A prompt's ids must tell which tokens are bidirectional. Here those are the images: the tokens
/// from this id to the next `kImageEnd`.
inline constexpr Token kImageStart = -700;
inline constexpr Token kImageEnd = -701;

std::vector<Token> image(const std::vector<Token>& contents);
/// The ranges of the images that start and end within `tokens`.
std::vector<Range> images_in(std::span<const Token> tokens);

using Indexes = std::vector<int64_t>;

/// `first`, `first + 1` and so on.
std::vector<int64_t> iota(int64_t count, int64_t first = 0);
std::vector<int64_t> join(std::vector<int64_t> head, const std::vector<int64_t>& tail);

/// `layer` with a `key_center` and a `key_spread` that differ in every head and channel.
Layer normalized(Layer layer);

/// A roomy cache of one layer.
CacheOptions one_layer(const Layer& layer, int64_t page_size = 16);

/// The tensors and options that the harness passes.
struct Calls {
  DType query = DType::kFloat32;
  DType key_value = DType::kFloat32;
  DType out = DType::kFloat32;
  Layout layout = Layout::kDense;
  bool in_place = false;     ///< `out` is `q`.
  bool write_first = false;  ///< `write` and then `attend` without keys.
  bool lse = true;
  Scoring scoring{};
  bool may_narrow = true;  ///< See `narrows_calls`.
};

/// A sequence and its model.
struct Twin {
  Sequence real;
  ModelSequence model;
  uint64_t scope_seed = 0;

  [[nodiscard]] int64_t length() const { return real.length(); }
  [[nodiscard]] Twin fork(std::optional<int64_t> at = {}) const;
  void truncate(int64_t length);
  void slide(int64_t window, int64_t sinks = 0);
  void keep(const std::vector<Range>& ranges);
};

/// The new tokens of one sequence, as in `Append`, and those of them that stay.
struct Chunk {
  Twin* twin = nullptr;
  int64_t count = 0;
  std::vector<Token> tokens{};
  Indexes parents{};
  std::optional<Indexes> accept{};
  std::vector<Range> bidirectional{};  ///< In order.
};

/// `tokens`, with their images as bidirectional ranges.
Chunk with_images(Twin& twin, std::vector<Token> tokens);

using Batch = std::vector<Chunk>;

class Harness;

/// An open step and its model.
class Forward {
 public:
  Forward(Harness& harness, Batch batch, StepOptions options);

  [[nodiscard]] Step& real() { return step_; }
  void write(int64_t layer);
  /// Returns what the cache computed.
  Attention attend(int64_t layer);
  /// Checks the states before the step and sets those after it.
  void advance_states();
  /// Attends in every layer and advances the states.
  std::vector<Attention> compute();
  void commit();

 private:
  struct Row {
    const Twin* twin;
    History path;     ///< The token's ancestors in this step, and itself.
    History ahead{};  ///< The later tokens of its bidirectional range.
  };
  struct Inputs {
    Tensor keys;
    std::optional<Tensor> values;
  };

  Inputs inputs(int64_t layer);

  Harness* harness_;
  Batch batch_;
  StepOptions options_;
  Step step_;
  std::vector<Row> rows_;
  std::vector<size_t> first_rows_;  ///< For each chunk, and the end.
};

/// Twins must not outlive it. Threads may share it as they may share a cache.
class Harness {
 public:
  explicit Harness(CacheOptions options, Calls calls = {});
  ~Harness() { invariants_.expect_after("the last close"); }

  [[nodiscard]] Cache& cache() { return cache_; }
  [[nodiscard]] const CacheOptions& options() const { return options_; }
  [[nodiscard]] const Invariants& invariants() const { return invariants_; }
  [[nodiscard]] Calls& calls() { return calls_; }

  [[nodiscard]] Twin sequence(const std::vector<Token>& prompt = {},
                              const LookupOptions& options = {});
  /// A new sequence of `count` tokens without ids, written but not attended.
  [[nodiscard]] Twin filled(int64_t count);
  /// Looks `prompt` up and computes the rest of it, with its images as bidirectional ranges. `hit`
  /// receives the length that was reused.
  Twin prefill(const std::vector<Token>& prompt, int64_t* hit = nullptr,
               const LookupOptions& options = {});

  [[nodiscard]] bool fits(const Batch& batch, StepOptions options = {}) const;
  [[nodiscard]] Forward begin(Batch batch, StepOptions options = {});
  /// A whole step. Returns what the cache computed for each layer.
  std::vector<Attention> run(Batch batch, StepOptions options = {});
  /// A whole step that only writes, for long contexts.
  void fill(Batch batch);

  /// Compares the length, the ids and everything that can be read; the rest must be refused.
  void check(const Twin& twin) const;

 private:
  friend class Forward;

  /// Extends `path`, which continues `model`, by token `index` of `chunk`.
  void extend(const ModelSequence& model, uint64_t scope_seed, const Chunk& chunk, int64_t index,
              History& path);
  void check_read(const Twin& twin, int64_t layer, Range range, bool held) const;

  CacheOptions options_;
  Calls calls_;
  Cache cache_;
  Invariants invariants_{cache_};
  std::atomic<uint64_t> unnamed_tokens_ = 0;
};

}  // namespace pagedkv::test

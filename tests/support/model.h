// What a cache should do, in float64 and without pages: each sequence is a plain list of tokens.
#pragma once

#include <pagedkv/cache.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <vector>

#include "support/encodings.h"
#include "support/numbers.h"

namespace pagedkv::test {

int64_t value_dim(const Layer& layer);

/// Turns one head as the layer's RoPE does at `position`. Without RoPE it does nothing.
void rotate(const Layer& layer, int64_t position, std::span<double> head);

/// The keys and values of one token in one layer, [kv_heads, dim].
struct KeyValue {
  Values keys;
  Values values;
};

/// What `layer` keeps of the `given` inputs of a token.
KeyValue as_stored(const Layer& layer, int64_t position, KeyValue given);

/// Whether float32 arithmetic could give an element of these inputs another compressed code.
bool is_near_a_tie(const Layer& layer, int64_t position, KeyValue given);

struct ModelToken {
  uint64_t seed = 0;           ///< Stands for the whole history up to here.
  std::optional<Token> id{};   ///< Set only if this token and all before it can be reused.
  std::vector<KeyValue> kv{};  ///< For each layer.
  Range range{};               ///< The positions of its bidirectional range, if it is in one.
};

using History = std::vector<std::shared_ptr<const ModelToken>>;

struct Scoring {
  std::optional<float> scale{};
  std::optional<float> softcap{};
  Values sink_logits{};
  Values alibi_slopes{};
  bool causal = false;
};

struct Attention {
  Values out;  ///< [tokens, query_heads, value_dim]
  Values lse;  ///< [tokens, query_heads]
};

class ModelSequence {
 public:
  /// `history` is a reused prefix.
  ModelSequence(const CacheOptions& options, const History& history);

  [[nodiscard]] const History& history() const { return history_; }
  [[nodiscard]] int64_t length() const { return std::ssize(history_); }
  [[nodiscard]] std::vector<Token> tokens() const;

  /// Whether `slide` or `keep` hides the key from the query.
  [[nodiscard]] bool hides(int64_t query, int64_t key) const;
  [[nodiscard]] bool sees(int64_t layer, int64_t query, int64_t key) const;
  [[nodiscard]] bool holds(int64_t layer, int64_t key) const { return held_[layer][key]; }
  /// Whether the first `length` tokens end inside a bidirectional range.
  [[nodiscard]] bool splits_range(int64_t length) const;
  [[nodiscard]] int64_t rewind_point(int64_t at) const;
  /// The first key that a hit of `length` takes, for the layer's window and the rewind before it.
  [[nodiscard]] int64_t first_in_hit(int64_t layer, int64_t length) const;
  /// Whether it holds those keys in every layer, and the states at `length`.
  [[nodiscard]] bool holds_hit(int64_t length) const;

  /// Adds to `result` the attention of the last token of `path`, which continues this sequence.
  /// `ahead` are the later tokens of its bidirectional range.
  void attend(int64_t layer, const History& path, Values query, const Scoring& scoring,
              Attention& result, const History& ahead = {}) const;

  void append(const History& path, bool per_token);
  void add_snapshot(int64_t position) { snapshots_.insert(position); }
  void truncate(int64_t length);
  [[nodiscard]] bool can_slide(int64_t window, int64_t sinks) const;
  void slide(int64_t window, int64_t sinks);
  void keep(std::span<const Range> ranges);

 private:
  void forget();

  const CacheOptions* options_;
  History history_;
  std::optional<int64_t> recent_;
  int64_t sinks_ = 0;
  std::set<int64_t> dropped_;            ///< By `keep`.
  std::set<int64_t> snapshots_;          ///< The lengths at which the states are known.
  std::vector<std::vector<bool>> held_;  ///< [layer][position]
};

}  // namespace pagedkv::test

#include "support/model.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace pagedkv::test {
namespace {

std::span<double> head_of(Values& values, int64_t head, int64_t dim) {
  return std::span(values).subspan(head * dim, dim);
}

int64_t rotary_dim(const Layer& layer, const Rope& rope) {
  if (rope.dim) return *rope.dim;
  if (!rope.frequencies.empty()) return 2 * std::ssize(rope.frequencies);
  return layer.latent ? layer.head_dim - value_dim(layer) : layer.head_dim;
}

void rotate_heads(const Layer& layer, int64_t position, Values& heads) {
  for (int64_t head = 0; head < std::ssize(heads) / layer.head_dim; ++head) {
    rotate(layer, position, head_of(heads, head, layer.head_dim));
  }
}

/// Replaces one head of a key by what the layer keeps of it. Returns what `round_as_stored` does.
double round_key(const Layer& layer, int64_t head, std::span<double> key) {
  const auto constant = [&](const std::vector<float>& given, size_t channel, double neutral) {
    return given.empty() ? neutral : given[head * layer.head_dim + channel];
  };
  for (size_t i = 0; i < key.size(); ++i) {
    key[i] = (key[i] - constant(layer.key_center, i, 0)) / constant(layer.key_spread, i, 1);
  }
  const double margin = round_as_stored(key_encoding(layer), key);
  for (size_t i = 0; i < key.size(); ++i) {
    key[i] = key[i] * constant(layer.key_spread, i, 1) + constant(layer.key_center, i, 0);
  }
  return margin;
}

struct SeenKey {
  const KeyValue* token;
  int64_t distance;
};

/// Softmax attention of one query head.
void attend_head(const Layer& layer, int64_t head, std::span<const double> query,
                 const std::vector<SeenKey>& seen, const Scoring& scoring, Attention& result) {
  const int64_t kv_head = head / (layer.query_heads / layer.kv_heads);
  const int64_t dim = value_dim(layer);
  const double scale = scoring.scale ? *scoring.scale : 1 / std::sqrt(layer.head_dim);
  Values scores;
  for (const auto& [token, distance] : seen) {
    const double score = scale * std::transform_reduce(query.begin(), query.end(),
                                                       &token->keys[kv_head * layer.head_dim], 0.0);
    scores.push_back(scoring.softcap ? *scoring.softcap * std::tanh(score / *scoring.softcap)
                                     : score);
    if (!scoring.alibi_slopes.empty())
      scores.back() -= scoring.alibi_slopes[head] * static_cast<double>(distance);
  }
  if (!scoring.sink_logits.empty()) scores.push_back(scoring.sink_logits[head]);

  const double top = std::ranges::max(scores);
  double total = 0;
  for (double& score : scores) {
    score = std::exp(score - top);
    total += score;
  }
  Values out(dim);
  for (size_t i = 0; i < seen.size(); ++i) {
    const double weight = scores[i] / total;
    const double* value = &seen[i].token->values[kv_head * dim];
    for (int64_t d = 0; d < dim; ++d) out[d] += weight * value[d];
  }
  result.out.insert(result.out.end(), out.begin(), out.end());
  result.lse.push_back(top + std::log(total));
}

}  // namespace

int64_t value_dim(const Layer& layer) { return layer.value_dim.value_or(layer.head_dim); }

void rotate(const Layer& layer, int64_t position, std::span<double> head) {
  if (!layer.rope) return;
  const Rope& rope = *layer.rope;
  const int64_t dim = rotary_dim(layer, rope);
  const std::span<double> part = layer.latent ? head.last(dim) : head.first(dim);
  for (int64_t i = 0; i < dim / 2; ++i) {
    const double frequency =
        rope.frequencies.empty()
            ? std::pow(rope.theta, -2.0 * static_cast<double>(i) / static_cast<double>(dim))
            : rope.frequencies[i];
    const double angle = static_cast<double>(position) * rope.scale * frequency;
    double& x = part[rope.interleaved ? 2 * i : i];
    double& y = part[rope.interleaved ? 2 * i + 1 : i + dim / 2];
    const double turned = x * std::cos(angle) - y * std::sin(angle);
    y = y * std::cos(angle) + x * std::sin(angle);
    x = turned;
  }
}

KeyValue as_stored(const Layer& layer, int64_t position, KeyValue given) {
  const int64_t dim = value_dim(layer);
  rotate_heads(layer, position, given.keys);
  given.values.resize(layer.kv_heads * dim);
  for (int64_t head = 0; head < layer.kv_heads; ++head) {
    const std::span<double> key = head_of(given.keys, head, layer.head_dim);
    const std::span<double> value = head_of(given.values, head, dim);
    round_key(layer, head, key);
    if (layer.latent) {
      std::ranges::copy(key.first(dim), value.begin());
    } else {
      round_as_stored(value_encoding(layer), value);
    }
  }
  return given;
}

bool is_near_a_tie(const Layer& layer, int64_t position, KeyValue given) {
  const auto near = [&](Values& heads, int64_t dim, const auto& round) {
    for (int64_t head = 0; head < std::ssize(heads) / dim; ++head) {
      if (round(head, head_of(heads, head, dim)) < 2e-6) return true;
    }
    return false;
  };
  if (has_integer_codes(layer.format) || (has_float8_codes(layer.format) && changes_keys(layer))) {
    rotate_heads(layer, position, given.keys);
    const auto round = [&](int64_t head, auto key) { return round_key(layer, head, key); };
    if (near(given.keys, layer.head_dim, round)) return true;
  } else if (layer.rope && layer.format != Format::kFloat32) {
    // Small elements have too many ties to avoid, and steps too fine to matter.
    constexpr double kRopeError = 4e-7;
    const DType type = layer.format == Format::kFloat16 ? DType::kFloat16 : DType::kBFloat16;
    rotate_heads(layer, position, given.keys);
    const auto is_tie = [&](double x) {
      return std::abs(x) > 0.25 && round_to(type, x - kRopeError) != round_to(type, x + kRopeError);
    };
    if (std::ranges::any_of(given.keys, is_tie)) return true;
  }
  const Encoding values = value_encoding(layer);
  const auto round = [&](int64_t /*head*/, auto value) { return round_as_stored(values, value); };
  return has_integer_codes(values.format) && near(given.values, value_dim(layer), round);
}

ModelSequence::ModelSequence(const CacheOptions& options, const History& history)
    : options_(&options), held_(options.layers.size()) {
  append(history, /*per_token=*/false);
}

std::vector<Token> ModelSequence::tokens() const {
  std::vector<Token> ids;
  for (const auto& token : history_) {
    if (const std::optional<Token> id = token->id) ids.push_back(*id);
  }
  return ids;
}

bool ModelSequence::hides(int64_t query, int64_t key) const {
  return dropped_.contains(key) || (recent_ && key >= sinks_ && query - key >= *recent_);
}

bool ModelSequence::sees(int64_t layer, int64_t query, int64_t key) const {
  const std::optional<int64_t> window = options_->layers[layer].window;
  const std::optional<int64_t> chunk = options_->layers[layer].chunk;
  return !hides(query, key) && (!window || query - key < *window) &&
         (!chunk || query / *chunk == key / *chunk);
}

bool ModelSequence::splits_range(int64_t length) const {
  return length > 0 && length < history_[length - 1]->range.stop;
}

int64_t ModelSequence::rewind_point(int64_t at) const {
  for (; at > 0; --at) {
    bool works = !splits_range(at) && (options_->states.empty() || snapshots_.contains(at));
    for (int64_t layer = 0; works && layer < std::ssize(held_); ++layer) {
      for (int64_t key = 0; works && key < at; ++key) {
        works = holds(layer, key) || !sees(layer, at, key);
      }
    }
    if (works) break;
  }
  return at;
}

int64_t ModelSequence::first_in_hit(int64_t layer, int64_t length) const {
  const int64_t window = options_->layers[layer].window.value_or(length);
  const int64_t chunk = options_->layers[layer].chunk.value_or(length + 1);
  const int64_t oldest_query = std::max<int64_t>(length - options_->rewind - 1, 0);
  return std::max(oldest_query - window + 1, oldest_query / chunk * chunk);
}

bool ModelSequence::holds_hit(int64_t length) const {
  for (int64_t layer = 0; layer < std::ssize(held_); ++layer) {
    for (int64_t key = first_in_hit(layer, length); key < length; ++key) {
      if (!holds(layer, key)) return false;
    }
  }
  return !splits_range(length) && (options_->states.empty() || snapshots_.contains(length));
}

void ModelSequence::attend(int64_t layer, const History& path, Values query, const Scoring& scoring,
                           Attention& result, const History& ahead) const {
  const Layer& spec = options_->layers[layer];
  const int64_t position = length() + std::ssize(path) - 1;
  const bool by_rank = spec.rope && spec.rope->by_rank;
  const int64_t last = position + (scoring.causal ? 0 : std::ssize(ahead));
  int64_t rank = 0;
  std::vector<SeenKey> seen;
  std::vector<KeyValue> renumbered;
  renumbered.reserve(by_rank ? last + 1 : 0);
  for (int64_t key = 0; key <= last; ++key) {
    if (!sees(layer, position, key)) continue;
    const auto& owner = key < length()    ? history_[key]
                        : key <= position ? path[key - length()]
                                          : ahead[key - position - 1];
    const KeyValue* token = &owner->kv[layer];
    if (key == position) rank = std::ssize(seen);
    if (by_rank) {
      renumbered.push_back(*token);
      rotate_heads(spec, std::ssize(seen) - key, renumbered.back().keys);
      token = &renumbered.back();
    }
    seen.push_back({token, std::abs(position - key)});
  }
  rotate_heads(spec, by_rank ? rank : position, query);
  for (int64_t head = 0; head < spec.query_heads; ++head) {
    attend_head(spec, head, head_of(query, head, spec.head_dim), seen, scoring, result);
  }
}

void ModelSequence::append(const History& path, bool per_token) {
  for (const auto& token : path) {
    history_.push_back(token);
    if (per_token) snapshots_.insert(length());
  }
  snapshots_.insert(length());
  for (auto& held : held_) held.resize(length(), true);
  forget();
}

void ModelSequence::truncate(int64_t length) {
  history_.resize(length);
  for (auto& held : held_) held.resize(length);
  dropped_.erase(dropped_.lower_bound(length), dropped_.end());
  snapshots_.erase(snapshots_.upper_bound(length), snapshots_.end());
}

bool ModelSequence::can_slide(int64_t window, int64_t sinks) const {
  return sinks >= 0 && sinks < window &&
         (!recent_ || (sinks <= sinks_ && window - sinks <= *recent_));
}

void ModelSequence::slide(int64_t window, int64_t sinks) {
  recent_ = window - sinks;
  sinks_ = sinks;
  forget();
}

void ModelSequence::keep(std::span<const Range> ranges) {
  for (int64_t key = 0; key < length(); ++key) {
    const auto covers = [&](Range range) { return range.start <= key && key < range.stop; };
    if (std::ranges::none_of(ranges, covers)) dropped_.insert(key);
  }
  forget();
}

void ModelSequence::forget() {
  const int64_t oldest_query = length() - options_->rewind - 1;
  for (int64_t layer = 0; layer < std::ssize(held_); ++layer) {
    for (int64_t key = 0; key < length(); ++key) {
      if (!sees(layer, std::max(key, oldest_query), key)) held_[layer][key] = false;
    }
  }
  snapshots_.erase(snapshots_.begin(), snapshots_.lower_bound(length() - options_->rewind));
}

}  // namespace pagedkv::test

#include "support/harness.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <memory>
#include <numeric>
#include <utility>

namespace pagedkv::test {
namespace {

/// Gives scores a deviation of about 2, so that no key's weight is negligible or overwhelming.
constexpr double kQueryBound = 6;

/// The seed of every poisoned token.
constexpr uint64_t kPoisonSeed = 0;

enum class Stream : uint8_t { kQuery, kKey, kValue, kState, kUnnamed, kHidden, kRange };

uint64_t branch(uint64_t seed, Stream stream, uint64_t index = 0) {
  return mix(mix(seed, static_cast<uint64_t>(stream)), index);
}

void append(Values& to, const Values& values) { to.insert(to.end(), values.begin(), values.end()); }

Values rounded(DType dtype, Values values) {
  for (double& x : values) x = round_to(dtype, x);
  return values;
}

KeyValue given(const Layer& layer, int64_t index, int64_t position, uint64_t seed, DType dtype) {
  const int64_t keys = layer.kv_heads * layer.head_dim;
  const int64_t values = layer.latent ? 0 : layer.kv_heads * value_dim(layer);
  if (seed == kPoisonSeed) {
    KeyValue poison{Values(keys, std::nan("")), Values(values, std::nan(""))};
    for (int64_t i = 0; i < values; i += 2) {
      poison.values[i] = std::numeric_limits<double>::infinity();
    }
    return poison;
  }
  Random key_source(branch(seed, Stream::kKey, index));
  Random value_source(branch(seed, Stream::kValue, index));
  KeyValue drawn;
  do {
    drawn = {rounded(dtype, key_source.values(keys)), rounded(dtype, value_source.values(values))};
  } while (is_near_a_tie(layer, position, drawn));
  return drawn;
}

/// Adds the state that follows `last`, the final token of a history if it has any.
void append_state(std::vector<std::byte>& to, const State& state, int64_t index,
                  const ModelToken* last) {
  size_t size = size_of(state.dtype);
  for (const int64_t extent : state.shape) size *= extent;
  if (last == nullptr) {
    to.insert(to.end(), state.initial.begin(), state.initial.end());
    to.resize(to.size() + size - state.initial.size());
    return;
  }
  Random random(branch(last->seed, Stream::kState, index));
  for (size_t i = 0; i < size; ++i) to.push_back(static_cast<std::byte>(random.bits()));
}

/// The calls for one layer.
Calls narrowed(Calls calls, const Layer& layer) {
  if (!calls.may_narrow || !narrows_calls()) return calls;
  const DType narrow = layer.format == Format::kBFloat16 ? DType::kBFloat16 : DType::kFloat16;
  if (calls.query == DType::kFloat32) calls.query = narrow;
  if (calls.out == DType::kFloat32) calls.out = narrow;
  return calls;
}

std::vector<Append> appends(const Batch& batch) {
  std::vector<Append> result;
  for (const Chunk& chunk : batch) {
    result.push_back(
        {&chunk.twin->real, chunk.count, chunk.tokens, chunk.parents, chunk.bidirectional});
  }
  return result;
}

}  // namespace

std::vector<int64_t> iota(int64_t count, int64_t first) {
  std::vector<int64_t> result(count);
  std::iota(result.begin(), result.end(), first);
  return result;
}

std::vector<int64_t> join(std::vector<int64_t> head, const std::vector<int64_t>& tail) {
  head.insert(head.end(), tail.begin(), tail.end());
  return head;
}

std::vector<Token> image(const std::vector<Token>& contents) {
  return join(join({kImageStart}, contents), {kImageEnd});
}

std::vector<Range> images_in(std::span<const Token> tokens) {
  std::vector<Range> ranges;
  for (auto end = tokens.begin();;) {
    const auto start = std::find(end, tokens.end(), kImageStart);
    end = std::find(start, tokens.end(), kImageEnd);
    if (end == tokens.end()) return ranges;
    ranges.push_back({start - tokens.begin(), end + 1 - tokens.begin()});
  }
}

Chunk with_images(Twin& twin, std::vector<Token> tokens) {
  std::vector<Range> ranges = images_in(tokens);
  return {.twin = &twin, .tokens = std::move(tokens), .bidirectional = std::move(ranges)};
}

Layer normalized(Layer layer) {
  Random random(layer.head_dim);
  for (int64_t i = 0; i < layer.kv_heads * layer.head_dim; ++i) {
    const Values drawn = random.values(2, 0.5);
    layer.key_center.push_back(static_cast<float>(drawn[0]));
    layer.key_spread.push_back(static_cast<float>(std::exp2(drawn[1])));
  }
  return layer;
}

CacheOptions one_layer(const Layer& layer, int64_t page_size) {
  return on_test_device({.layers = {layer}, .memory = 64 * kMiB, .page_size = page_size});
}

Twin Twin::fork(std::optional<int64_t> at) const {
  Twin child{real.fork(at), model, scope_seed};
  Invariants(real).expect_after("fork");
  child.model.truncate(at.value_or(model.length()));
  return child;
}

void Twin::truncate(int64_t length) {
  real.truncate(length);
  Invariants(real).expect_after("truncate");
  model.truncate(length);
}

void Twin::slide(int64_t window, int64_t sinks) {
  real.slide(window, sinks);
  Invariants(real).expect_after("slide");
  model.slide(window, sinks);
}

void Twin::keep(const std::vector<Range>& ranges) {
  real.keep(ranges);
  Invariants(real).expect_after("keep");
  model.keep(ranges);
}

Forward::Forward(Harness& harness, Batch batch, StepOptions options)
    : harness_(&harness),
      batch_(std::move(batch)),
      options_(options),
      step_(harness.cache_.step(appends(batch_), options)),
      first_rows_{0} {
  harness.invariants_.expect_after("step");
  std::vector<int64_t> positions;
  for (const Chunk& chunk : batch_) {
    const Twin& twin = *chunk.twin;
    for (int64_t i = 0; i < std::max(chunk.count, std::ssize(chunk.tokens)); ++i) {
      const int64_t parent = chunk.parents.empty() ? i - 1 : chunk.parents[i];
      History path = parent < 0 ? History{} : rows_[first_rows_.back() + parent].path;
      positions.push_back(twin.model.length() + std::ssize(path));
      harness.extend(twin.model, twin.scope_seed, chunk, i, path);
      rows_.push_back({&twin, std::move(path)});
    }
    const std::span rows = std::span(rows_).subspan(first_rows_.back());
    for (const Range range : chunk.bidirectional) {
      for (int64_t i = range.start; i < range.stop; ++i) {
        const History& whole = rows[range.stop - 1].path;
        rows[i].ahead.assign(whole.begin() + i + 1, whole.end());
      }
    }
    first_rows_.push_back(rows_.size());
  }
  EXPECT_EQ(step_.positions(), positions);
}

Forward::Inputs Forward::inputs(int64_t layer) {
  const Layer& spec = harness_->options_.layers[layer];
  const Calls& calls = harness_->calls_;
  KeyValue all;
  for (const Row& row : rows_) {
    const int64_t position = row.twin->model.length() + std::ssize(row.path) - 1;
    const KeyValue token = given(spec, layer, position, row.path.back()->seed, calls.key_value);
    append(all.keys, token.keys);
    append(all.values, token.values);
  }
  const auto tensor = [&](int64_t dim, const Values& values) {
    return Tensor({std::ssize(rows_), spec.kv_heads, dim}, values, calls.key_value, calls.layout);
  };
  Inputs result{tensor(spec.head_dim, all.keys), {}};
  if (!spec.latent) result.values = tensor(value_dim(spec), all.values);
  return result;
}

void Forward::write(int64_t layer) {
  if (harness_->options_.layers[layer].shares) return;
  Inputs in = inputs(layer);
  std::optional<TensorView> v;
  if (in.values) v = in.values->view();
  step_.write(layer, in.keys.view(), v);
}

Attention Forward::attend(int64_t layer) {
  const Layer& spec = harness_->options_.layers[layer];
  Calls calls = narrowed(harness_->calls_, spec);
  // Layers differ in their heads, so each takes the slopes that it needs.
  if (!calls.scoring.alibi_slopes.empty()) calls.scoring.alibi_slopes.resize(spec.query_heads);
  Values queries;
  Attention expected;
  for (const Row& row : rows_) {
    Random random(branch(row.path.back()->seed, Stream::kQuery, layer));
    const Values query =
        rounded(calls.query, random.values(spec.query_heads * spec.head_dim, kQueryBound));
    append(queries, query);
    row.twin->model.attend(layer, row.path, query, calls.scoring, expected, row.ahead);
  }

  std::optional<Inputs> in;
  std::optional<TensorView> k;
  std::optional<TensorView> v;
  if (calls.write_first) {
    write(layer);
  } else if (!spec.shares) {
    in = inputs(layer);
    k = in->keys.view();
    if (in->values) v = in->values->view();
  }
  const int64_t tokens = std::ssize(rows_);
  Tensor q({tokens, spec.query_heads, spec.head_dim}, queries, calls.query, calls.layout);
  Tensor separate({tokens, spec.query_heads, value_dim(spec)}, {}, calls.out, calls.layout);
  Tensor& out = calls.in_place ? q : separate;
  Tensor lse({tokens, spec.query_heads}, {}, DType::kFloat32, calls.layout);
  const Values& sink_logits = calls.scoring.sink_logits;
  Tensor sinks({std::ssize(sink_logits)}, sink_logits, calls.query, calls.layout);
  const Values& alibi_slopes = calls.scoring.alibi_slopes;
  Tensor slopes({std::ssize(alibi_slopes)}, alibi_slopes, calls.query, calls.layout);
  AttendOptions options{.scale = calls.scoring.scale,
                        .softcap = calls.scoring.softcap,
                        .ignore_bidirectional = calls.scoring.causal};
  if (!alibi_slopes.empty()) options.alibi_slopes = slopes.view();
  if (!sink_logits.empty()) options.sink_logits = sinks.view();
  if (calls.lse) options.lse = lse.view();

  step_.attend(layer, q.view(), k, v, out.view(), options);

  Attention actual{out.values(), calls.lse ? lse.values() : Values{}};
  Tolerance out_allowed = output_tolerance(spec, out.view().dtype);
  Tolerance lse_allowed = lse_tolerance(spec);
  if (!on_cpu() && calls.query != DType::kFloat32 && out.view().dtype != DType::kFloat32) {
    out_allowed.absolute += tensor_core_score_error(spec) + tensor_core_weight_error(spec);
    lse_allowed.absolute += tensor_core_score_error(spec);
  }
  EXPECT_TRUE(agree(actual.out, expected.out, out_allowed))
      << "output of layer " << layer << " for " << tokens << " tokens";
  if (calls.lse) {
    EXPECT_TRUE(agree(actual.lse, expected.lse, lse_allowed)) << "lse of layer " << layer;
  }
  EXPECT_TRUE(out.gaps_untouched() && lse.gaps_untouched());
  EXPECT_TRUE(calls.in_place || agree(q.values(), queries)) << "q was changed";
  return actual;
}

void Forward::advance_states() {
  const std::vector<State>& states = harness_->options_.states;
  for (int64_t index = 0; index < std::ssize(states); ++index) {
    const State& state = states[index];
    std::vector<std::byte> before;
    std::vector<std::byte> after;
    for (size_t i = 0; i < batch_.size(); ++i) {
      const History& history = batch_[i].twin->model.history();
      append_state(before, state, index, history.empty() ? nullptr : history.back().get());
      const size_t stop = first_rows_[i + 1];
      for (size_t row = options_.per_token ? first_rows_[i] : stop - 1; row < stop; ++row) {
        append_state(after, state, index, rows_[row].path.back().get());
      }
    }
    // Set first: that must not show until the commit.
    const int64_t count = options_.per_token ? std::ssize(rows_) : std::ssize(batch_);
    const auto view = [&](std::vector<std::byte>& bytes, std::byte* uploaded, int64_t rows) {
      return MutableTensorView(uploaded != nullptr ? uploaded : bytes.data(), state.dtype,
                               join({rows}, state.shape))
          .on(test_device());
    };
    const auto given_state = upload(after);
    step_.set_state(index, view(after, given_state.get(), count));
    std::vector<std::byte> actual(before.size(), std::byte{0xff});
    const auto taken_state = upload(actual);
    step_.state(index, view(actual, taken_state.get(), std::ssize(batch_)));
    if (taken_state) download(taken_state.get(), actual);
    EXPECT_TRUE(actual == before) << "state " << index;
  }
}

std::vector<Attention> Forward::compute() {
  std::vector<Attention> results(harness_->options_.layers.size());
  for (int64_t layer = 0; layer < std::ssize(results); ++layer) results[layer] = attend(layer);
  advance_states();
  return results;
}

void Forward::commit() {
  std::vector<Accept> accept;
  for (const Chunk& chunk : batch_) {
    if (chunk.accept) accept.push_back({&chunk.twin->real, *chunk.accept});
  }
  std::ranges::reverse(accept);  // Their order is free.
  step_.commit(accept);
  harness_->invariants_.expect_after("commit");
  for (size_t i = 0; i < batch_.size(); ++i) {
    const Chunk& chunk = batch_[i];
    if (chunk.accept && chunk.accept->empty()) continue;
    const size_t last =
        chunk.accept ? first_rows_[i] + chunk.accept->back() : first_rows_[i + 1] - 1;
    chunk.twin->model.append(rows_[last].path, options_.per_token);
    EXPECT_EQ(chunk.twin->length(), chunk.twin->model.length());
  }
}

Harness::Harness(CacheOptions options, Calls calls)
    : options_(on_test_device(std::move(options))), calls_(std::move(calls)), cache_(options_) {}

void Harness::extend(const ModelSequence& model, uint64_t scope_seed, const Chunk& chunk,
                     int64_t index, History& path) {
  const auto id = chunk.tokens.empty() ? std::nullopt : std::optional(chunk.tokens[index]);
  const int64_t position = model.length() + std::ssize(path);
  const History& before = path.empty() ? model.history() : path;
  ModelToken token{.seed = before.empty() ? scope_seed : before.back()->seed};
  token.seed = id ? mix(token.seed, *id) : branch(token.seed, Stream::kUnnamed, ++unnamed_tokens_);
  for (const Range range : chunk.bidirectional) {
    if (index < range.start || index >= range.stop) continue;
    token.range = {model.length() + range.start, model.length() + range.stop};
    token.seed = branch(token.seed, Stream::kRange, range.stop - range.start);
    for (int64_t i = index; id && i < range.stop; ++i)
      token.seed = mix(token.seed, chunk.tokens[i]);
  }
  const int64_t last = std::max(position, token.range.stop - 1);
  bool hidden = false;
  for (int64_t key = 0; id && !hidden && key < last; ++key) hidden = model.hides(last, key);
  if (hidden) token.seed = branch(token.seed, Stream::kHidden);
  if (!hidden && (before.empty() || before.back()->id)) token.id = id;
  if (id == kPoison) token.seed = kPoisonSeed;

  for (const Layer& layer : options_.layers) {
    const int64_t number = std::ssize(token.kv);
    token.kv.push_back(
        layer.shares ? token.kv[*layer.shares]
                     : as_stored(layer, position,
                                 given(layer, number, position, token.seed, calls_.key_value)));
  }
  path.push_back(std::make_shared<const ModelToken>(std::move(token)));
}

Twin Harness::sequence(const std::vector<Token>& prompt, const LookupOptions& options) {
  uint64_t scope_seed = 1;
  for (const char letter : options.scope) scope_seed = mix(scope_seed, letter);
  Sequence real = cache_.sequence(prompt, options);
  invariants_.expect_after("sequence");
  const ModelSequence empty(options_, {});
  History history;
  const Chunk whole{.tokens = prompt, .bidirectional = images_in(prompt)};
  for (int64_t i = 0; i < real.length(); ++i) extend(empty, scope_seed, whole, i, history);
  ModelSequence model(options_, history);
  EXPECT_FALSE(model.splits_range(model.length())) << "a hit of " << model.length();
  // Which earlier states come with a hit depends on what was cached. Their values are checked when
  // they are used.
  for (int64_t at = std::max<int64_t>(model.length() - options_.rewind, 1); at < model.length();
       ++at) {
    if (real.rewind_point(at) == at) model.add_snapshot(at);
  }
  return {std::move(real), std::move(model), scope_seed};
}

Twin Harness::filled(int64_t count) {
  Twin twin = sequence();
  // In pieces, since each row of a step holds its own path.
  for (int64_t done = 0; done < count; done += 250) {
    fill({{&twin, std::min<int64_t>(250, count - done)}});
  }
  return twin;
}

Twin Harness::prefill(const std::vector<Token>& prompt, int64_t* hit,
                      const LookupOptions& options) {
  Twin twin = sequence(prompt, options);
  if (hit != nullptr) *hit = twin.length();
  run({with_images(twin, {prompt.begin() + twin.length(), prompt.end()})});
  return twin;
}

bool Harness::fits(const Batch& batch, StepOptions options) const {
  return cache_.fits(appends(batch), options);
}

Forward Harness::begin(Batch batch, StepOptions options) {
  return {*this, std::move(batch), options};
}

std::vector<Attention> Harness::run(Batch batch, StepOptions options) {
  Forward forward = begin(std::move(batch), options);
  std::vector<Attention> results = forward.compute();
  forward.commit();
  return results;
}

void Harness::fill(Batch batch) {
  Forward forward = begin(std::move(batch));
  for (int64_t layer = 0; layer < std::ssize(options_.layers); ++layer) forward.write(layer);
  forward.advance_states();
  forward.commit();
}

void Harness::check(const Twin& twin) const {
  const int64_t length = twin.model.length();
  ASSERT_EQ(twin.length(), length);
  EXPECT_EQ(twin.real.tokens(), twin.model.tokens());
  for (int64_t layer = 0; layer < std::ssize(options_.layers); ++layer) {
    for (int64_t start = 0, stop = 0; start < length; start = stop) {
      const bool held = twin.model.holds(layer, start);
      while (stop < length && twin.model.holds(layer, stop) == held) ++stop;
      if (held) {
        check_read(twin, layer, {start, stop}, true);
      } else {
        check_read(twin, layer, {start, start + 1}, false);
        check_read(twin, layer, {stop - 1, std::min(stop + 1, length)}, false);
      }
    }
  }
  Invariants(twin.real).expect_after("read");
}

void Harness::check_read(const Twin& twin, int64_t layer, Range range, bool held) const {
  SCOPED_TRACE(testing::Message() << "reading layer " << layer << " from " << range.start << " to "
                                  << range.stop);
  const Layer& spec = options_.layers[layer];
  const int64_t count = range.stop - range.start;
  Tensor keys({count, spec.kv_heads, spec.head_dim}, {}, calls_.out, calls_.layout);
  Tensor values({count, spec.kv_heads, value_dim(spec)}, {}, calls_.out, calls_.layout);
  if (!held) {
    EXPECT_THROW(twin.real.read(layer, range, keys.view(), values.view()), InvalidArgument);
    return;
  }
  twin.real.read(layer, range, keys.view(), values.view());
  KeyValue expected;
  for (int64_t position = range.start; position < range.stop; ++position) {
    append(expected.keys, twin.model.history()[position]->kv[layer].keys);
    append(expected.values, twin.model.history()[position]->kv[layer].values);
  }
  EXPECT_TRUE(agree(keys.values(), rounded(calls_.out, std::move(expected.keys)),
                    key_tolerance(spec, calls_.out)));
  EXPECT_TRUE(agree(values.values(), rounded(calls_.out, std::move(expected.values)),
                    value_tolerance(spec, calls_.out)));
  EXPECT_TRUE(keys.gaps_untouched() && values.gaps_untouched());
}

}  // namespace pagedkv::test

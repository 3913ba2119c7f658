#include "c/options.h"

#include <string>

#include "base/format.h"
#include "c/arguments.h"
#include "c/handles.h"
#include "c/tensors.h"

namespace pagedkv::c {
namespace {

std::optional<Format> to_format(pagedkv_format format, const char* name) {
  if (format == 0) return std::nullopt;
  if (!is_format(format)) {
    throw Misuse("a layer's " + std::string(name) + " is " + std::to_string(format) +
                 "; pass one of the PAGEDKV_FORMAT constants");
  }
  return static_cast<Format>(format);  // The constants have the enum's values.
}

std::optional<Rope> to_rope(const pagedkv_rope* given) {
  if (given == nullptr) return std::nullopt;
  const pagedkv_rope rope = read(given, "rope");
  const auto frequencies = array(rope.frequencies, rope.frequency_count, "frequencies");
  check_counted(rope.frequencies, rope.frequency_count, "frequencies", "frequency_count");
  return Rope{.theta = unless_zero(rope.theta).value_or(Rope{}.theta),
              .scale = unless_zero(rope.scale).value_or(Rope{}.scale),
              .frequencies = {frequencies.begin(), frequencies.end()},
              .dim = unless_zero(rope.dim),
              .interleaved = rope.interleaved != 0,
              .by_rank = rope.by_rank != 0};
}

std::vector<float> to_floats(const float* values, int64_t count, const char* name,
                             const char* count_name) {
  const auto floats = array(values, count, name);
  check_counted(values, count, name, count_name);
  return {floats.begin(), floats.end()};
}

State to_state(const pagedkv_state& state) {
  const auto shape = array(state.shape, state.ndim, "a state's shape");
  const auto initial =
      array(static_cast<const std::byte*>(state.initial), state.initial_size, "initial");
  check_counted(state.initial, state.initial_size, "initial", "initial_size");
  const bool typed = state.dtype.code != 0 || state.dtype.bits != 0 || state.dtype.lanes != 0;
  return {.shape = {shape.begin(), shape.end()},
          .dtype = typed ? to_dtype(state.dtype, "a state") : State{}.dtype,
          .initial = {initial.begin(), initial.end()}};
}

Spill to_spill(const pagedkv_spill& spill) {
  return {.directory = text(spill.directory, "the directory of spill"),
          .size = unless_zero(spill.size).value_or(Spill{}.size)};
}

}  // namespace

Layer to_layer(const pagedkv_layer& layer) {
  return {.query_heads = layer.query_heads,
          .kv_heads = layer.kv_heads,
          .head_dim = layer.head_dim,
          .format = to_format(layer.format, "format").value_or(Format{}),
          .value_dim = unless_zero(layer.value_dim),
          .value_format = to_format(layer.value_format, "value_format"),
          .key_scale = unless_zero(layer.key_scale),
          .value_scale = unless_zero(layer.value_scale),
          .window = unless_zero(layer.window),
          .rope = to_rope(layer.rope),
          .latent = layer.latent != 0,
          .shares = flagged(layer.has_shares, layer.shares, "shares"),
          .key_center =
              to_floats(layer.key_center, layer.key_center_count, "key_center", "key_center_count"),
          .key_spread =
              to_floats(layer.key_spread, layer.key_spread_count, "key_spread", "key_spread_count"),
          .chunk = unless_zero(layer.chunk)};
}

CacheOptions to_cache_options(const pagedkv_cache_options* options) {
  check_pointer(options, "options");
  const pagedkv_cache_options given = read(options, "options");
  CacheOptions result{.layers = read_each(given.layers, given.layer_count, "layers", to_layer),
                      .memory = given.memory,
                      .states = read_each(given.states, given.state_count, "states", to_state),
                      .rewind = given.rewind,
                      .threads = given.threads};
  if (given.page_size != 0) result.page_size = given.page_size;
  if (given.device != nullptr) result.device = given.device;
  if (given.executor != nullptr) result.executor = given.executor->executor;
  if (given.spill != nullptr) result.spill = to_spill(read(given.spill, "spill"));
  if (given.model_id != nullptr) result.model_id = given.model_id;
  for (const pagedkv_store* store : array(given.stores, given.store_count, "stores")) {
    result.stores.push_back(required(store, "an element of stores").store);
  }
  return result;
}

}  // namespace pagedkv::c

#include "model/model.h"

#include <algorithm>
#include <cmath>
#include <string>

#include "base/cache_line.h"
#include "base/check.h"
#include "base/dtype.h"

namespace pagedkv {
namespace {

void check_size(const std::string& where, const char* name, int64_t value) {
  require(value >= 1 && value <= kMaxLayerSize, where, name, " is ", value,
          "; it must be from 1 to ", kMaxLayerSize);
}

void check_format(const std::string& where, const char* name, Format format) {
  require(is_format(static_cast<int>(format)), where, name, " is ", static_cast<int>(format),
          ", which names no format; choose one, such as float16");
}

Rotation resolve_rope(const std::string& where, const Rope& rope, const LayerSpec& layer) {
  const int64_t room = layer.keys.dim - (layer.latent ? layer.values.dim : 0);
  const int64_t given = std::ssize(rope.frequencies);
  const int64_t dim = rope.dim.value_or(given > 0 ? 2 * given : room);
  require(dim >= 2 && dim % 2 == 0 && dim <= room, where, "rope.dim is ", dim,
          "; it must be even and from 2 to ", room,
          layer.latent ? ", since the value part of a latent key cannot be rotated" : "");
  require(given == 0 || given == dim / 2, where, "rope.frequencies has ", given,
          " values; give one for each of the ", dim / 2, " pairs");
  require(std::isfinite(rope.theta) && rope.theta > 0, where, "rope.theta is ", rope.theta,
          "; it must be finite and positive");
  require(std::isfinite(rope.scale) && rope.scale > 0, where, "rope.scale is ", rope.scale,
          "; it must be finite and positive");
  Rotation rotation{.frequencies = rope.frequencies,
                    .first = layer.latent ? layer.keys.dim - dim : 0,
                    .interleaved = rope.interleaved,
                    .by_rank = rope.by_rank};
  for (int64_t i = given; i < dim / 2; ++i) {
    const double exponent = -2.0 * static_cast<double>(i) / static_cast<double>(dim);
    rotation.frequencies.push_back(std::pow(rope.theta, exponent));
  }
  for (double& frequency : rotation.frequencies) {
    frequency *= rope.scale;
    require(std::isfinite(frequency), where, "rope.frequencies holds ", frequency,
            " once scaled; all must be finite");
  }
  return rotation;
}

void resolve_scale(const std::string& where, const char* name, std::optional<float> scale,
                   Plane& plane) {
  if (!scale) return;
  require(is_float8(plane.format), where, name, " is for the FP8 formats, not ", plane.format,
          "; leave it out");
  check_float8_scale(where, name, *scale);
  plane.scale = *scale;
}

/// The values of a layer's `key_center` or `key_spread`, with `neutral` for all if none are given.
std::vector<float> resolve_channels(const std::string& where, const char* name,
                                    const std::vector<float>& given, float neutral, float least,
                                    const LayerSpec& layer) {
  // Kernels multiply queries by these, and the products must stay finite and normal.
  constexpr float kMost = 1e10F;
  const int64_t dim = layer.keys.dim;
  if (given.empty()) return std::vector<float>(layer.kv_heads * dim, neutral);
  require(is_integer(layer.keys.format) || is_float8(layer.keys.format), where, name,
          " is for int8, int4 and FP8 keys, not ", layer.keys.format, "; leave it out");
  require(std::ssize(given) == layer.kv_heads * dim, where, name, " has ", given.size(),
          " values; give kv_heads x head_dim = ", layer.kv_heads * dim);
  const auto fits = [&](float x) { return int{x >= least} & int{x <= kMost}; };
  // The packed operators come here on every call. A loop with no early exit is vectorised.
  int all_fit = 1;
  for (const float x : given) all_fit &= fits(x);
  if (all_fit == 0) {
    const int64_t at = std::ranges::find_if_not(given, fits) - given.begin();
    fail(where, name, " holds ", given[at], " for head ", at / dim, ", channel ", at % dim,
         "; each must be from ", least, " to ", kMost);
  }
  return given;
}

void check_same_storage(const std::string& where, const LayerSpec& reader, const LayerSpec& owner,
                        Window reader_window, Window owner_window) {
  const auto same = [&](bool equal, const char* name) {
    require(equal, where, name, " differs from that of the layer that it shares; make them equal");
  };
  same(reader.kv_heads == owner.kv_heads, "kv_heads");
  same(reader.keys.dim == owner.keys.dim, "head_dim");
  same(reader.values.dim == owner.values.dim, "value_dim");
  same(reader.keys.format == owner.keys.format, "format");
  same(reader.values.format == owner.values.format, "value_format");
  same(reader.keys.scale == owner.keys.scale, "key_scale");
  same(reader.values.scale == owner.values.scale, "value_scale");
  same(reader.key_center == owner.key_center, "key_center");
  same(reader.key_spread == owner.key_spread, "key_spread");
  same(reader.latent == owner.latent, "latent");
  same(reader_window.size == owner_window.size, "window");
  same(reader_window.chunk == owner_window.chunk, "chunk");
  // Queries must turn as the stored keys did. `by_rank` leaves keys alone, so it may differ.
  same(reader.rotation.frequencies == owner.rotation.frequencies &&
           reader.rotation.interleaved == owner.rotation.interleaved,
       "rope");
}

int64_t state_bytes(const std::string& where, const State& state) {
  require(state.shape.size() < TensorView::kMaxRank, where, "shape has ", state.shape.size(),
          " dimensions; ", TensorView::kMaxRank - 1, " is the most");
  int64_t bytes = size_of(state.dtype);
  for (const int64_t size : state.shape) {
    require(size >= 1, where, "shape holds ", size, "; every size must be at least 1");
    bytes = checked_mul(bytes, size, where + "the size");
  }
  require(bytes < kEndless, where, "the size of ", bytes, " bytes overflows the address space");
  require(state.initial.empty() || std::ssize(state.initial) == bytes, where, "initial has ",
          state.initial.size(), " bytes; its shape and dtype need ", bytes);
  return bytes;
}

}  // namespace

void check_float8_scale(std::string_view where, const char* name, float scale) {
  // Kernels fold it into other factors, which must stay finite and normal.
  require(scale >= 1e-20F && scale <= 1e20F, where, name, " is ", scale,
          "; it must be positive and finite (1e-20 to 1e20)");
}

LayerSpec resolve_layer(const std::string& where, const Layer& layer, int64_t page_size) {
  LayerSpec spec;
  spec.query_heads = layer.query_heads;
  spec.kv_heads = layer.kv_heads;
  spec.keys = {.format = layer.format, .dim = layer.head_dim};
  spec.values = {.format = layer.value_format.value_or(layer.format),
                 .dim = layer.value_dim.value_or(layer.head_dim)};
  spec.latent = layer.latent;
  check_size(where, "query_heads", spec.query_heads);
  check_size(where, "kv_heads", spec.kv_heads);
  check_size(where, "head_dim", spec.keys.dim);
  check_size(where, "value_dim", spec.values.dim);
  check_format(where, "format", spec.keys.format);
  check_format(where, "value_format", spec.values.format);
  require(spec.query_heads % spec.kv_heads == 0, where, "query_heads is ", spec.query_heads,
          "; it must be a multiple of kv_heads=", spec.kv_heads);
  require(layer.window.value_or(1) >= 1, where, "window is ", layer.window.value_or(1),
          "; it must be at least 1, or be left out for full attention");
  require(layer.chunk.value_or(1) >= 1, where, "chunk is ", layer.chunk.value_or(1),
          "; it must be at least 1, or be left out for full attention");

  resolve_scale(where, "key_scale", layer.key_scale, spec.keys);
  resolve_scale(where, "value_scale", layer.value_scale, spec.values);
  if (!layer.key_center.empty() || !layer.key_spread.empty()) {
    spec.key_center = resolve_channels(where, "key_center", layer.key_center, 0, -1e10F, spec);
    spec.key_spread = resolve_channels(where, "key_spread", layer.key_spread, 1, 1e-10F, spec);
  }
  if (is_integer(spec.keys.format)) {
    // The largest power of two that divides the key, and the value that is part of a latent one.
    // Values of their own have no huge channels to spread, and gain nothing.
    const int64_t dims = spec.keys.dim | (spec.latent ? spec.values.dim : 0);
    spec.keys.mix_block = dims & -dims;
  }

  const auto plane_bytes = [&](const Plane& plane) {
    return round_up(page_size * row_bytes(plane.format, plane.dim), sizeof(float));
  };
  spec.head_bytes = plane_bytes(spec.keys);
  if (spec.latent) {
    require(spec.values.dim <= spec.keys.dim, where, "value_dim is ", spec.values.dim,
            "; in a latent layer it is part of the key, so at most head_dim=", spec.keys.dim);
    require(spec.values.format == spec.keys.format, where, "value_format is ", spec.values.format,
            "; a latent layer is stored once, so leave it out");
    require(!layer.value_scale || spec.values.scale == spec.keys.scale, where,
            "value_scale differs from key_scale; a latent layer is stored once, so leave it out");
    spec.values.scale = spec.keys.scale;
    spec.values.mix_block = spec.keys.mix_block;
  } else {
    spec.values_offset = spec.head_bytes;
    spec.head_bytes += plane_bytes(spec.values);
  }
  if (layer.rope) spec.rotation = resolve_rope(where, *layer.rope, spec);
  return spec;
}

Model::Model(std::span<const Layer> layer_options, std::span<const State> state_options,
             int64_t tokens_per_page)
    : page_size(tokens_per_page) {
  require(page_size >= 1 && page_size <= kMaxPageSize, "Cache: page_size is ", page_size,
          "; it must be from 1 to ", kMaxPageSize);
  require(!layer_options.empty() || !state_options.empty(),
          "Cache: layers is empty; give at least one layer or state");

  for (const Layer& layer : layer_options) {
    const std::string where = concat("Cache: layer ", layers.size(), ": ");
    LayerSpec spec = resolve_layer(where, layer, page_size);
    const Window window{.size = std::min(layer.window.value_or(kEndless), kEndless),
                        .chunk = std::min(layer.chunk.value_or(kEndless), kEndless)};
    spec.group = std::ranges::find(groups, window, &GroupSpec::window) - groups.begin();
    if (layer.shares) {
      require(*layer.shares >= 0 && *layer.shares < std::ssize(layers), where, "shares is ",
              *layer.shares, "; it must name an earlier layer");
      const LayerSpec& shared = layers[*layer.shares];
      check_same_storage(where, spec, shared, window, groups[shared.group].window);
      spec.owner = shared.owner;
      spec.offset = shared.offset;
    } else {
      if (spec.group == groups.size()) groups.push_back({.window = window});
      int64_t& page_bytes = groups[spec.group].page_bytes;
      spec.owner = layers.size();
      spec.offset = page_bytes;
      page_bytes = checked_add(page_bytes, spec.kv_heads * spec.head_bytes, "Cache: a page's size");
    }
    layers.push_back(std::move(spec));
  }

  for (const State& state : state_options) {
    const int64_t bytes = state_bytes(concat("Cache: state ", states.size(), ": "), state);
    states.push_back({.state = state, .offset = snapshot_bytes, .bytes = bytes});
    snapshot_bytes = checked_add(snapshot_bytes, round_up(bytes, kCacheLine), "Cache: the states");
  }
}

}  // namespace pagedkv

// The cache's options, checked and resolved into what pages hold.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/format.h"
#include "model/window.h"
#include "pagedkv/layer.h"

namespace pagedkv {

/// Far above any model, and low enough that products of a few such sizes cannot overflow.
inline constexpr int64_t kMaxLayerSize = int64_t{1} << 16;
inline constexpr int64_t kMaxPageSize = int64_t{1} << 20;

struct Rotation {
  std::vector<double> frequencies;  // Radians for each position. Empty: the caller rotates.
  int64_t first = 0;                // The first channel that turns.
  bool interleaved = false;
  bool by_rank = false;
};

/// How the keys, or the values, of a layer are stored.
struct Plane {
  Format format = Format::kFloat32;
  int64_t dim = 0;
  float scale = 1;        // Stored = x / scale.
  int64_t mix_block = 1;  // The channels that are mixed together before rounding; 1 for none.
};

struct LayerSpec {
  int64_t query_heads = 0;
  int64_t kv_heads = 0;
  Plane keys;
  Plane values;  // In a latent layer, the front of `keys`.
  bool latent = false;
  Rotation rotation;
  // [kv_head][channel]: what is stored is (key - center) / spread. Both are empty, or neither.
  std::vector<float> key_center;
  std::vector<float> key_spread;
  size_t owner = 0;    // The layer that writes what this one reads: itself, unless it shares.
  size_t group = 0;    // Whose pages hold it.
  int64_t offset = 0;  // Bytes from the start of a page to the first head.
  int64_t head_bytes = 0;
  int64_t values_offset = 0;  // Bytes from the start of a head.

  [[nodiscard]] int64_t heads_per_kv() const { return query_heads / kv_heads; }
};

/// Checks a layer alone, and lays it out at the start of a page. Messages begin with `where`.
LayerSpec resolve_layer(const std::string& where, const Layer& layer, int64_t page_size);
void check_float8_scale(std::string_view where, const char* name, float scale);

/// The layers with one window and chunk. They need the same tokens for as long, so one page holds
/// them all.
struct GroupSpec {
  Window window;
  int64_t page_bytes = 0;
};

struct StateSpec {
  State state;
  int64_t offset = 0;  // Bytes from the start of a snapshot.
  int64_t bytes = 0;
};

struct Model {
  /// Errors: InvalidArgument, naming the layer or state and the field.
  Model(std::span<const Layer> layer_options, std::span<const State> state_options,
        int64_t tokens_per_page);

  int64_t page_size;
  std::vector<LayerSpec> layers;
  std::vector<GroupSpec> groups;
  std::vector<StateSpec> states;
  int64_t snapshot_bytes = 0;  // One page that holds every state of one sequence.
};

}  // namespace pagedkv

#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "pagedkv/tensor.h"

namespace pagedkv {

/// How keys or values are stored in pages. Zero is no format, so that none is chosen by accident.
enum class Format : uint8_t {
  kFloat32 = 1,
  kFloat16,
  kBFloat16,
  kFloat8E4M3,  ///< Rounds to nearest, and saturates at 448 times the layer's scale.
  kFloat8E5M2,  ///< The same, at 57344.
  kInt8,        ///< With a scale and a zero point for each token and head.
  kInt4,        ///< The same, with 4-bit codes.
};

/// Rotary position embedding, applied by the cache to queries and keys.
/// Pair i of a token at position p turns by p * scale * frequency[i].
struct Rope {
  double theta = 10000.0;             ///< frequency[i] = theta^(-2i / dim).
  double scale = 1.0;                 ///< Multiplies the position.
  std::vector<double> frequencies{};  ///< dim / 2 values that replace those from `theta`.
  /// Channels that turn: the leading ones, or the trailing ones of a latent layer. By default
  /// twice the `frequencies`, else the whole head, or all of a latent key that is not its value.
  std::optional<int64_t> dim{};
  bool interleaved = false;  ///< Pairs are (2i, 2i + 1), not (i, i + dim / 2).
  bool by_rank = false;      ///< Act as if the visible keys were numbered 0, 1, 2, ...

  bool operator==(const Rope&) const = default;
};

/// One attention layer. Like `Rope` and `State`, it is checked when a `Cache` is made.
struct Layer {
  int64_t query_heads = 0;               ///< Required. A multiple of `kv_heads`.
  int64_t kv_heads = 0;                  ///< Required.
  int64_t head_dim = 0;                  ///< Required. The size of a query and of a key.
  Format format{};                       ///< Required.
  std::optional<int64_t> value_dim{};    ///< `head_dim` by default.
  std::optional<Format> value_format{};  ///< `format` by default.
  std::optional<float> key_scale{};      ///< For FP8 only: x / scale is stored. 1 by default.
  std::optional<float> value_scale{};    ///< The same, for values.
  std::optional<int64_t> window{};       ///< The keys that a query sees, its own among them.
  std::optional<Rope> rope{};            ///< Without it, the caller has rotated q and k.
  bool latent = false;  ///< The value is the first `value_dim` of the key, stored once (MLA).
  /// Reads that earlier layer's pages, and takes no keys or values. What describes the stored
  /// tokens, which is every field but `query_heads`, must be the same.
  std::optional<int64_t> shares{};
  /// For int8, int4 and FP8 keys: (key - center) / spread is what is rounded, after `rope`.
  /// Attention and `read` undo it. Each is [kv_heads][head_dim], or empty for all 0 and all 1.
  std::vector<float> key_center{};
  std::vector<float> key_spread{};
  /// A query sees only the keys of its own run of this many positions, and of its `window`.
  std::optional<int64_t> chunk{};

  bool operator==(const Layer&) const = default;
};

/// One recurrent tensor for each sequence.
struct State {
  std::vector<int64_t> shape{};      ///< Up to 7 sizes, each at least 1.
  DType dtype = DType::kFloat32;     ///< Any. The bytes are stored as they are.
  std::vector<std::byte> initial{};  ///< Dense and row-major. Empty means zeros.
};

}  // namespace pagedkv

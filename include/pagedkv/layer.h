#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "pagedkv/tensor.h"

namespace pagedkv {

/// How keys or values are stored in pages. Zero is no format, so that none is chosen by accident.
enum class Format : uint8_t {
  kFloat32 = 1,  ///< IEEE single precision.
  kFloat16,      ///< IEEE half precision.
  kBFloat16,     ///< The upper 16 bits of float32, rounded to nearest.
  kFloat8E4M3,   ///< FP8 that rounds to nearest, and saturates at 448 times the layer's scale.
  kFloat8E5M2,   ///< FP8 that rounds to nearest, and saturates at 57344 times the layer's scale.
  kInt8,         ///< 8-bit codes, with a scale and a zero point for each token and head.
  kInt4,         ///< 4-bit codes, with a scale and a zero point for each token and head.
};

/// Rotary position embedding (RoPE), which the cache applies to queries and keys. Channel pair i of
/// a token at position p is rotated by the angle p * scale * frequency[i].
struct Rope {
  double theta = 10000.0;  ///< The base of the frequencies: frequency[i] = theta^(-2i / dim).
  double scale = 1.0;      ///< Multiplies the position.
  /// Replaces the frequencies from `theta` with these dim / 2 values.
  std::vector<double> frequencies{};
  /// How many channels are rotated: the leading ones, or the trailing ones of a latent layer. The
  /// default is twice the number of `frequencies` if they are given. Otherwise it is the whole
  /// head, or in a latent layer the part of the key that is not the value.
  std::optional<int64_t> dim{};
  bool interleaved = false;  ///< Pairs channels as (2i, 2i + 1), not as (i, i + dim / 2).
  /// Numbers the keys that a query sees 0, 1, 2, ..., so that hidden tokens leave no gap.
  bool by_rank = false;

  bool operator==(const Rope&) const = default;
};

/// Describes one attention layer. Like `Rope` and `State`, it is checked when a `Cache` is made.
struct Layer {
  int64_t query_heads = 0;  ///< Required. The number of query heads, a multiple of `kv_heads`.
  int64_t kv_heads = 0;     ///< Required. The number of key and value heads.
  int64_t head_dim = 0;     ///< Required. The channels of one head of a query or a key.
  Format format{};          ///< Required. The format in which keys are stored.
  /// The channels of one head of a value, `head_dim` by default.
  std::optional<int64_t> value_dim{};
  /// The format in which values are stored, `format` by default.
  std::optional<Format> value_format{};
  /// For FP8 keys only: key / key_scale is stored. The default is 1.
  std::optional<float> key_scale{};
  /// For FP8 values only: value / value_scale is stored. The default is 1.
  std::optional<float> value_scale{};
  /// The most keys that a query sees, counting its own. By default it sees all earlier keys.
  std::optional<int64_t> window{};
  /// Has the cache rotate queries and keys. Without it, the cache takes them as they are.
  std::optional<Rope> rope{};
  /// Makes the value the first `value_dim` channels of the key, so that it is stored once (MLA).
  bool latent = false;
  /// The index of an earlier layer whose keys and values this one reads. It then takes none of its
  /// own. Every other field but `query_heads` must be the same as in that layer.
  std::optional<int64_t> shares{};
  /// For int8, int4 and FP8 keys: (key - key_center) / key_spread is what is rounded, after `rope`.
  /// Attention and `Sequence::read` undo it. It is [kv_heads, head_dim], or empty for all 0.
  std::vector<float> key_center{};
  /// The positive divisors that go with `key_center`: [kv_heads, head_dim], or empty for all 1.
  std::vector<float> key_spread{};
  /// Splits the positions into runs of this many. A query then sees only keys of its own run, and
  /// `window` applies too. By default there are no chunks.
  std::optional<int64_t> chunk{};

  bool operator==(const Layer&) const = default;
};

/// Describes a recurrent tensor of which each sequence has one, such as a Mamba layer's state.
struct State {
  std::vector<int64_t> shape{};  ///< The shape for one sequence: up to 7 sizes, each at least 1.
  /// The element type, which may be any. The bytes are stored as they are.
  DType dtype = DType::kFloat32;
  /// The state of an empty sequence, dense and row-major. Empty means zeros.
  std::vector<std::byte> initial{};
};

}  // namespace pagedkv

// Where the keys and values of one layer lie, in memory that anyone may own. With an
// `AttentionPlan`, this is all that the attention kernels know of a cache.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "backend/score.h"
#include "base/format.h"
#include "model/model.h"
#include "pagedkv/tensor.h"

namespace pagedkv {

/// The keys or the values, as [page][kv_head][slot] rows. Strides count bytes.
struct PlaneView : Plane {
  std::byte* data = nullptr;  // The codes of page 0, head 0, slot 0.
  int64_t page_stride = 0;
  int64_t head_stride = 0;
  int64_t slot_stride = 0;
  // In an integer format: the bytes from a head's codes to the `Affine` of its slot 0. Those of
  // the other slots follow densely.
  int64_t affines = 0;
  // With a `panel` of 1, each row is in one piece. Otherwise rows are cut into units, and those of
  // `panel` slots interleave: [slot / panel][unit][slot % panel]. Only the CPU kernels take that,
  // and only as backend/cpu/page_layout.h arranges it.
  int64_t panel = 1;
  int64_t unit_bytes = 0;
  // If it is not 0, a row is cut into equal parts, which lie this far apart. With a `panel` of 1,
  // a part is one unit: whole elements of a float format. Otherwise it is `slot_stride` bytes,
  // whose units interleave as above.
  int64_t unit_stride = 0;
  // [kv_head]: further factors of `scale`, or null. Only the CPU kernels take them.
  const float* head_scales = nullptr;
  // Rows are `Q8Group`s, and `format` is the float32 that they are read as. Each row is then in
  // one piece.
  bool q8_0 = false;

  [[nodiscard]] constexpr float head_scale(int64_t kv_head) const {
    return head_scales != nullptr ? head_scales[kv_head] : 1;
  }
  [[nodiscard]] constexpr bool interleaved() const { return panel > 1; }
  [[nodiscard]] constexpr bool scattered() const { return unit_stride != 0; }

  /// The bytes of a row, without any `Affine`.
  [[nodiscard]] constexpr int64_t row_code_bytes() const {
    return q8_0 ? dim / Q8Group::kChannels * Q8Group::kBytes : code_bytes(format, dim);
  }

  [[nodiscard]] constexpr std::byte* head(int64_t page, int64_t kv_head) const {
    return data + page * page_stride + kv_head * head_stride;
  }

  /// Bytes from a `head` to the first unit of `slot`, and to its `Affine`.
  [[nodiscard]] constexpr int64_t codes_at(int64_t slot) const {
    const int64_t lane = slot & (panel - 1);
    return (slot - lane) * slot_stride + lane * unit_bytes;
  }
  [[nodiscard]] constexpr int64_t affine_at(int64_t slot) const {
    return affines + slot * int64_t{sizeof(Affine)};
  }
};

/// What is stored of a key is (key - center) / spread, channel by channel. Since
/// q . key = (q * spread) . stored + q . center, attention changes each query and not the keys.
struct KeyNormalization {
  const float* center = nullptr;  // [kv_head][channel]. If it is null, keys are stored as they are.
  const float* spread = nullptr;

  [[nodiscard]] constexpr bool is_set() const { return center != nullptr; }
  /// The same from `kv_head` on, for keys of `dim` channels.
  [[nodiscard]] constexpr KeyNormalization head(int64_t kv_head, int64_t dim) const {
    return {center + kv_head * dim, spread + kv_head * dim};
  }
};

struct KvView {
  int64_t kv_heads = 0;
  PlaneView keys;
  PlaneView values;
  bool latent = false;  // `values` is `keys` with a smaller `dim`, so each row is read once.
  KeyNormalization normalization{};  // In the memory of the device that attends.
};

/// The rest of a call to a device's `attend`. The caller has checked all of it.
struct AttendArguments {
  TensorView q;  // [token][query head][dim]
  MutableTensorView out;
  ScoreTransform score;
  std::optional<TensorView> sink_logits{};
  std::optional<MutableTensorView> lse{};
  // [query head]. A finished score loses its head's slope times the distance between the positions
  // of its query and its key.
  std::optional<TensorView> alibi_slopes{};
};

/// A layer as a `Cache` lays it out in `memory`, with each row in one piece. A head holds its keys
/// and then its values, each with its `Affine`s first, so that it is one run for the memory system.
/// The view's `normalization` points into `layer`.
KvView view_in_pages(const LayerSpec& layer, int64_t page_size, std::byte* memory);

}  // namespace pagedkv

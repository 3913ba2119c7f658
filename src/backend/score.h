// How a dot product becomes a score. This is the only definition, for the kernels of every device.
#pragma once

#include <numbers>

namespace pagedkv {

/// Scores are in base 2, since 2^x is cheaper than e^x everywhere.
inline constexpr float kLog2E = std::numbers::log2e_v<float>;

struct ScoreTransform {
  float scale = 1;
  float softcap = 0;  // 0: none.

  /// What a kernel multiplies each query, or each dot product, by before it calls `apply`.
  /// `key_unit` is what one unit of a key is worth as that kernel loads it.
  [[nodiscard]] constexpr float factor(float key_unit = 1) const {
    return scale * key_unit * (softcap > 0 ? 1 / softcap : kLog2E);
  }

  /// Changes scores of one query head in place, before any is masked. `Scores` is a row of them on
  /// the CPU and a register on a GPU, with the arithmetic that is used here as its methods.
  template <class Scores>
  [[gnu::always_inline]] constexpr void apply(Scores& scores) const {
    if (softcap > 0) {
      scores.tanh();
      scores.multiply(softcap * kLog2E);
    }
  }
};

}  // namespace pagedkv

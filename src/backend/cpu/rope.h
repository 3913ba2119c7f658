#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "model/model.h"

namespace pagedkv::cpu {

/// The cosines and sines of one rotation at the positions of a step's tokens.
class Angles {
 public:
  /// `rotation` and `positions` outlive it.
  Angles(const Rotation& rotation, std::span<const int64_t> positions);

  [[nodiscard]] bool serves(const Rotation& rotation) const;

  /// Rotates `count` rows of `token`, `stride` floats apart, to `position`: the token's own, which
  /// is in the table, or any other.
  void rotate(const Rotation& rotation, int64_t token, int64_t position, float* rows, int64_t count,
              int64_t stride) const;

 private:
  void compute(int64_t position, float* turn) const;

  std::span<const double> frequencies_;
  std::span<const int64_t> positions_;
  std::vector<float> table_;  // [token][cos, sin][pair]
};

}  // namespace pagedkv::cpu

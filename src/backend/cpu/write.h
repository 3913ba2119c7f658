// Stores new keys and values in pages that page_layout.h has arranged.
#pragma once

#include <cstdint>
#include <functional>
#include <span>

#include "backend/cpu/kernel_set.h"
#include "backend/kv_view.h"
#include "pagedkv/executor.h"
#include "plan/plan.h"

namespace pagedkv::cpu {

/// In place of a slot: the token is not stored.
inline constexpr Slot kSkipped{-1, 0};

/// Changes a token's key before it is stored, if it is not empty.
using KeyRotation = std::function<void(int64_t token, float* key)>;

/// The keys and values of a batch, and where they go.
struct NewRows {
  const KvView& kv;
  std::span<const Slot> slots;  // [token]
  const TensorView& k;          // [token][kv_head][dim]
  const TensorView* v;          // The same, or null in a latent layer.
  KeyRotation rotate;
  const KernelSet& kernels;

  void write_all(Executor& executor) const;

  /// `scratch` has `scratch_floats`.
  void write(int64_t token, int64_t head, float* scratch) const;
  [[nodiscard]] int64_t scratch_floats() const;
};

}  // namespace pagedkv::cpu

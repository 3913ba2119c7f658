// The checks that several operators share.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "base/views.h"
#include "pagedkv/ops.h"
#include "plan/ops/move.h"
#include "plan/ops/route.h"

namespace pagedkv::ops {

/// `check_view`, and the rank. `meaning` describes the shape, as in "[tokens, heads, dim]".
void check_rank(Argument argument, const TensorView& view, size_t rank, std::string_view meaning);

/// Whether the dimensions from `first_axis` on are dense and row-major.
bool is_dense_from(const TensorView& view, size_t first_axis);

/// Refuses a view that is not. `what` names those dimensions, as in "each block".
void check_dense_from(Argument argument, const TensorView& view, size_t first_axis,
                      std::string_view what);

void check_at_least(Argument argument, int64_t value, int64_t least);

struct Named {
  std::string_view name;
  const TensorView& view;
};

/// Refuses a device that is neither the host nor a GPU.
bool is_gpu(Argument argument, Device device);

/// A checked tensor of int32 or int64. Its name is a literal.
class Indexes {
 public:
  Indexes(Argument argument, const TensorView& view, size_t rank, std::string_view meaning);

  [[nodiscard]] Argument argument() const { return argument_; }
  [[nodiscard]] int64_t size(size_t axis = 0) const { return view_.shape[axis]; }
  [[nodiscard]] bool on_host() const { return view_.device == Device(); }

  /// Only on the host.
  template <class... Index>
  int64_t operator()(Index... indexes) const {
    int64_t offset = 0;
    size_t axis = 0;
    ((offset += static_cast<int64_t>(indexes) * view_.strides[axis++]), ...);
    if (view_.dtype == DType::kInt32) return static_cast<const int32_t*>(view_.data)[offset];
    return static_cast<const int64_t*>(view_.data)[offset];
  }

  /// For a tensor of one or two dimensions.
  [[nodiscard]] IndexList list() const;

 private:
  Argument argument_;
  TensorView view_;
};

/// The first `count` + 1 entries of cumulative lengths, which start at 0 and never decrease. None
/// if they are not on the host.
std::vector<int64_t> read_cumulative(const Indexes& entries, int64_t count);

/// The indexes of two entries that are equal, leaving out negative ones.
std::optional<std::pair<size_t, size_t>> find_repeat(std::span<const int64_t> values);

/// The checked slots of `route`, if they are on the host. A GPU checks its own.
std::vector<int64_t> read_slots(std::string_view call, const SlotRoute& route);

void check_row_for_each_slot(Argument argument, const TensorView& tokens, int64_t slots);

/// The FP8 type that vLLM's `kv_cache_dtype` names, or none for "auto". The message about a wrong
/// name also offers `other_names`.
std::optional<DType> float8_named(std::string_view call, std::string_view kv_cache_dtype,
                                  std::string_view other_names = {});

/// Refuses a cache that cannot hold codes of the type `float8`.
void check_float8_storage(Argument argument, const TensorView& view, DType float8);

}  // namespace pagedkv::ops

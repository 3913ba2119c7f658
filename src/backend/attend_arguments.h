// The checks of an attention call that a `Cache` and the operators have in common.
#pragma once

#include <cstdint>
#include <string_view>

#include "backend/kv_view.h"
#include "pagedkv/step.h"

namespace pagedkv {

/// What the tensors of the call must be like.
struct AttendShape {
  std::string_view call;
  int64_t tokens = 0;
  int64_t query_heads = 0;
  int64_t head_dim = 0;
  int64_t value_dim = 0;
  Device device;
};

AttendArguments check_attend(const AttendShape& shape, const TensorView& q,
                             const MutableTensorView& out, const AttendOptions& options);

}  // namespace pagedkv

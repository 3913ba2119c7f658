#include "backend/attend_arguments.h"

#include <cmath>

#include "base/check.h"
#include "base/views.h"

namespace pagedkv {

AttendArguments check_attend(const AttendShape& shape, const TensorView& q,
                             const MutableTensorView& out, const AttendOptions& options) {
  const std::string_view call = shape.call;
  const auto check_floats = [&](const char* name, const TensorView& view,
                                std::initializer_list<int64_t> sizes, std::string_view meaning) {
    check_shape({call, name}, view, sizes, meaning);
    check_attention_dtype({call, name}, view);
    check_device({call, name}, view, shape.device);
  };
  check_floats("q", q, {shape.tokens, shape.query_heads, shape.head_dim},
               "[tokens, query_heads, head_dim]");
  check_floats("out", out, {shape.tokens, shape.query_heads, shape.value_dim},
               "[tokens, query_heads, value_dim]");
  check_writable({call, "out"}, out);
  require(same_view(q, out) || !may_overlap(q, out), call,
          ": out overlaps q; pass q itself, or a separate tensor");
  const float scale = options.scale.value_or(
      static_cast<float>(1 / std::sqrt(static_cast<double>(shape.head_dim))));
  require(std::isfinite(scale), call, ": scale is ", scale, "; it must be finite");
  // Kernels multiply it by log2(e) and divide by it.
  const float softcap = options.softcap.value_or(1);
  require(softcap >= 1e-30F && softcap <= 1e30F, call, ": softcap is ", softcap,
          "; it must be positive and finite (1e-30 to 1e30), or be left out");
  if (options.sink_logits) {
    check_floats("sink_logits", *options.sink_logits, {shape.query_heads}, "[query_heads]");
  }
  if (options.alibi_slopes) {
    check_floats("alibi_slopes", *options.alibi_slopes, {shape.query_heads}, "[query_heads]");
  }
  if (options.lse) {
    const Argument argument{call, "lse"};
    check_shape(argument, *options.lse, {shape.tokens, shape.query_heads}, "[tokens, query_heads]");
    check_dtype(argument, *options.lse, DType::kFloat32);
    check_device(argument, *options.lse, shape.device);
    check_writable(argument, *options.lse);
    require(!may_overlap(*options.lse, q) && !may_overlap(*options.lse, out), call,
            ": lse overlaps q or out; pass a separate tensor");
  }
  return {q,
          out,
          {scale, options.softcap.value_or(0)},
          options.sink_logits,
          options.lse,
          options.alibi_slopes};
}

}  // namespace pagedkv

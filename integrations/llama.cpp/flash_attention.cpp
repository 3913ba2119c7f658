#include "flash_attention.h"

#include <algorithm>
#include <array>
#include <cstddef>
#include <span>
#include <vector>

#include "ggml-impl.h"

namespace pagedkv::llama {
namespace {

// An older ggml has no `kv_rows`, and leaves its place among the sources empty.
constexpr size_t kKnownSources = 6;

// The places in `op_params`. The last two are hints, which do not change the result.
enum Parameter : uint8_t { kScale, kMaxBias, kSoftcap, kPrecision, kMostVisible, kKnownParameters };

std::optional<DType> dtype_of(ggml_type type) {
  switch (type) {
    case GGML_TYPE_F32:
      return DType::kFloat32;
    case GGML_TYPE_F16:
      return DType::kFloat16;
    case GGML_TYPE_BF16:
      return DType::kBFloat16;
    case GGML_TYPE_Q8_0:
      return DType::kUInt8;
    default:
      return std::nullopt;
  }
}

/// As [streams, cells, kv_heads, dim]. A row of q8_0 is passed as its bytes.
TensorView cache_view(const ggml_tensor& cache) {
  const bool as_bytes = cache.type == GGML_TYPE_Q8_0;
  const auto stride = [&](int i) {
    return static_cast<int64_t>(cache.nb[i] / (as_bytes ? 1 : cache.nb[0]));
  };
  const auto dim =
      as_bytes ? static_cast<int64_t>(ggml_row_size(cache.type, cache.ne[0])) : cache.ne[0];
  return {cache.data,
          *dtype_of(cache.type),
          {cache.ne[3], cache.ne[1], cache.ne[2], dim},
          {stride(3), stride(1), stride(2), 1}};
}

/// As [tokens of all streams, heads, dim]. If no strides can say that, it is a view of `copy`.
TensorView query_view(const ggml_tensor& q, std::vector<float>& copy) {
  const auto [dim, tokens, heads, streams] = q.ne;
  const auto stride = [&](int i) { return static_cast<int64_t>(q.nb[i] / sizeof(float)); };
  if (tokens == 1 || streams == 1 || stride(3) == tokens * stride(1)) {
    return {q.data,
            DType::kFloat32,
            {streams * tokens, heads, dim},
            {stride(tokens == 1 ? 3 : 1), stride(2), 1}};
  }
  copy.reserve(ggml_nelements(&q));
  for (int64_t token = 0; token < streams * tokens; ++token) {
    for (int64_t head = 0; head < heads; ++head) {
      const float* row = static_cast<const float*>(q.data) + token / tokens * stride(3) +
                         token % tokens * stride(1) + head * stride(2);
      copy.insert(copy.end(), row, row + dim);
    }
  }
  return {copy.data(), DType::kFloat32, {streams * tokens, heads, dim}};
}

}  // namespace

FlashAttention::FlashAttention(const ggml_tensor& node)
    : out(node),
      q(*node.src[0]),
      k(*node.src[1]),
      v(*node.src[2]),
      mask(node.src[3]),
      sinks(node.src[4]),
      kv_rows(node.src[5]) {}

std::optional<std::string> FlashAttention::reason_to_decline() const {
  const auto any = [](auto values) {
    return std::ranges::any_of(values, [](auto value) { return value != decltype(value){}; });
  };
  const auto is_dense = [](const ggml_tensor* tensor, ggml_type type) {
    return tensor->type == type && ggml_is_contiguous(tensor);
  };
  if (any(std::span(out.src).subspan(kKnownSources))) return "it has an unknown source tensor";
  if (any(std::span(out.op_params).subspan(kKnownParameters))) return "it has an unknown parameter";
  if (ggml_get_op_params_f32(&out, kMaxBias) != 0) return "it has ALiBi";
  for (const ggml_tensor* cache : {&k, &v}) {
    if (!dtype_of(cache->type)) return std::string("its cache is ") + ggml_type_name(cache->type);
  }
  if (mask != nullptr && mask->ne[2] != 1) return "each head has its own mask";

  const bool rows_known = std::ranges::all_of(std::array{&q, &k, &v}, [](const ggml_tensor* each) {
    return each->nb[0] == ggml_type_size(each->type) && !ggml_is_empty(each);
  });
  const bool caches_known = std::ranges::equal(std::span(k.ne).last(3), std::span(v.ne).last(3)) &&
                            k.ne[3] == (kv_rows != nullptr ? 1 : streams());
  const bool mask_known =
      mask == nullptr || (is_dense(mask, GGML_TYPE_F16) && mask->ne[1] >= tokens() &&
                          mask->ne[0] == (kv_rows != nullptr ? kv_rows->ne[0] : cells()));
  const bool kv_rows_known =
      kv_rows == nullptr || (mask != nullptr && is_dense(kv_rows, GGML_TYPE_I32) &&
                             kv_rows->ne[1] == streams() && ggml_nrows(kv_rows) == streams());
  if (q.type == GGML_TYPE_F32 && is_dense(&out, GGML_TYPE_F32) && rows_known && caches_known &&
      mask_known && kv_rows_known && (sinks == nullptr || is_dense(sinks, GGML_TYPE_F32))) {
    return std::nullopt;
  }
  return "its tensors have an unknown type or layout";
}

void FlashAttention::compute(const ops::AttentionPlan& plan, Executor& executor) const {
  ops::AttentionOptions attention{.scale = ggml_get_op_params_f32(&out, kScale)};
  if (const float softcap = ggml_get_op_params_f32(&out, kSoftcap); softcap != 0) {
    attention.softcap = softcap;
  }
  if (sinks != nullptr) {
    attention.sink_logits = TensorView(sinks->data, DType::kFloat32, {ggml_nelements(sinks)});
  }
  const bool quantized = k.type == GGML_TYPE_Q8_0 || v.type == GGML_TYPE_Q8_0;
  std::vector<float> copy;
  ops::paged_attention(plan, query_view(q, copy), cache_view(k), cache_view(v),
                       {out.data, DType::kFloat32, {streams() * tokens(), out.ne[1], out.ne[0]}},
                       attention, quantized ? "q8_0" : "auto", 1.0F, 1.0F, {.executor = &executor});
}

}  // namespace pagedkv::llama

// The core of pagedkv/_attention.py.
#include <algorithm>
#include <array>
#include <cstring>
#include <limits>
#include <optional>
#include <utility>

#include "base/format.h"
#include "operator_call.h"
#include "options.h"
#include "pagedkv/paged_attention.h"

namespace pagedkv::python {
namespace {

struct Plan {
  ops::AttentionPlan native;
  bool refillable = false;
  std::optional<Device> gpu{};  // A refill runs on torch's current stream there.
};

/// The tensors that describe a batch.
struct Tables {
  Tables(Call& call, const char* name, const nb::tuple& given)
      : starts(call.indexes(given[0], "query_starts")),
        lengths(call.indexes(given[1], "kv_lengths")),
        blocks(call.indexes(given[2], "block_tables")) {
    const Any both = given[3];
    if (both.is_none()) return;
    const nb::tuple pair = to_items(both, {name, "visible"}, "a pair (starts, ranges)");
    if (pair.size() != 2) refuse({name, "visible"}, both, "a pair (starts, ranges)");
    visible = {call.indexes(pair[0], "visible starts"), call.indexes(pair[1], "visible ranges")};
  }

  TensorView starts;
  TensorView lengths;
  TensorView blocks;
  std::optional<ops::VisibleRanges> visible;
};

Plan plan_attention(const nb::tuple& given, Any block_size, Any causal, Any window, Any chunk,
                    Any max_tokens, Any max_blocks) {
  Call call("plan_attention", Threads(nb::none(), nb::none()));
  const Tables tables(call, "plan_attention", given);
  const int64_t size = call.integer(block_size, "block_size");
  ops::PlanOptions options{.causal = call.flag(causal, "causal"),
                           .window = call.optional(to_int, window, "window"),
                           .chunk = call.optional(to_int, chunk, "chunk"),
                           .visible = tables.visible,
                           .max_tokens = call.optional(to_int, max_tokens, "max_tokens"),
                           .max_blocks = call.optional(to_int, max_blocks, "max_blocks")};
  std::optional<ops::AttentionPlan> made;
  call.run([&](const ops::Options& how) {
    options.stream = how.stream;
    made = ops::plan_attention(tables.starts, tables.lengths, tables.blocks, size, options);
  });
  return {std::move(made).value(), options.max_tokens.has_value()};
}

void refill(Plan& plan, const nb::tuple& given) {
  Call call("refill", Threads(nb::none(), nb::none()));
  if (plan.gpu) call.use(*plan.gpu);
  const Tables tables(call, "refill", given);
  call.run([&](const ops::Options& how) {
    plan.native.refill(tables.starts, tables.lengths, tables.blocks, {tables.visible, how.stream});
  });
}

/// The queries, the options and the results of either form of attention.
class Attention {
 public:
  /// `options` are scale, softcap, sink_logits, alibi_slopes, out and return_lse.
  Attention(Call& call, Any q, const nb::tuple& options)
      : call_(call), options_(options), q_(call.in(q, "q")) {}

  /// Calls `attend(q, out, attention, options)`, and returns what the caller asked for.
  template <class Attend>
  nb::object run(Plan& plan, int64_t value_dim, const Attend& attend) {
    ops::AttentionOptions attention{.scale = call_.optional(to_double, options_[0], "scale"),
                                    .softcap = call_.optional(to_double, options_[1], "softcap"),
                                    .sink_logits = call_.optional_in(options_[2], "sink_logits"),
                                    .alibi_slopes = call_.optional_in(options_[3], "alibi_slopes")};
    // The library refuses a `q` of another rank, for which these sizes may be 0.
    const std::array sizes{q_.shape[0], q_.shape[1], value_dim};
    nb::object result = options_[4];
    MutableTensorView out;
    if (result.is_none()) {
      const Tensor made = padded(plan, q_.dtype, sizes, 0);
      out = made.mutable_view();
      result = made.object();
    } else {
      out = call_.out(result, "out");
    }
    if (call_.flag(options_[5], "return_lse")) {
      const Tensor lse = padded(plan, DType::kFloat32, std::span(sizes).first(2),
                                -std::numeric_limits<float>::infinity());
      attention.lse = lse.mutable_view();
      result = nb::make_tuple(result, lse.object());
    }
    call_.run(attend, q_, out, attention);
    if (q_.device != Device()) plan.gpu = q_.device;
    return result;
  }

 private:
  /// A new result, with `padding` in the rows that the library leaves alone. Only float32 may have
  /// any padding but 0.
  Tensor padded(const Plan& plan, DType dtype, std::span<const int64_t> sizes, float padding) {
    Tensor made = call_.result(q_.device, dtype, sizes);
    const int64_t tokens = plan.native.tokens();
    if (q_.device != Device()) {
      // A graph may be replayed with fewer tokens than it was captured with.
      if (plan.refillable || sizes[0] > tokens) made.object().attr("fill_")(padding);
    } else if (sizes[0] > tokens && made.bytes() > 0) {
      const size_t used = made.bytes() / sizes[0] * tokens;
      std::byte* rest = static_cast<std::byte*>(made.mutable_view().data) + used;
      if (dtype == DType::kFloat32) {
        std::fill_n(reinterpret_cast<float*>(rest), (made.bytes() - used) / sizeof(float), padding);
      } else {
        std::memset(rest, 0, made.bytes() - used);
      }
    }
    return made;
  }

  Call& call_;
  const nb::tuple& options_;
  TensorView q_;
};

nb::object paged_attention(const Threads& threads, Plan& plan, Any q, Any key_cache,
                           Any value_cache, Any kv_cache_dtype, Any k_scale, Any v_scale,
                           const nb::tuple& options) {
  Call call("paged_attention", threads);
  Attention attention(call, q, options);
  const TensorView keys = call.in(key_cache, "key_cache");
  const TensorView values = call.in(value_cache, "value_cache");
  const std::string stored = call.text(kv_cache_dtype, "kv_cache_dtype");
  const ops::Scale key_scale = call.scale_or_one(k_scale, "k_scale");
  const ops::Scale value_scale = call.scale_or_one(v_scale, "v_scale");
  const bool x_split = keys.rank == 5;
  int64_t value_dim = values.shape[x_split || values.rank == 3 ? 2 : 3];
  if (stored == "q8_0" && values.dtype == DType::kUInt8) {
    value_dim = value_dim / Q8Group::kBytes * Q8Group::kChannels;
  }
  return attention.run(
      plan, value_dim,
      [&](const auto& queries, const auto& out, const auto& with, const auto& how) {
        ops::paged_attention(plan.native, queries, keys, values, out, with, stored, key_scale,
                             value_scale, how);
      });
}

int64_t packed_bytes(Any layer, Any block_size) {
  return ops::packed_bytes(to_layer(layer), to_int(block_size, {"packed_bytes", "block_size"}));
}

void write_packed(const Threads& threads, Any layer, Any k, Any v, Any pool, Any slot_mapping) {
  Call call("write_packed", threads);
  call.run(ops::write_packed, to_layer(layer), call.in(k, "k"), call.optional_in(v, "v"),
           call.out(pool, "pool"), call.indexes(slot_mapping, "slot_mapping"));
}

nb::object packed_attention(const Threads& threads, Plan& plan, Any layer, Any q, Any pool,
                            const nb::tuple& options) {
  Call call("packed_attention", threads);
  Attention attention(call, q, options);
  const Layer stored = to_layer(layer);
  const TensorView blocks = call.in(pool, "pool");
  // The library refuses a layer with a size out of range, which must not be allocated first.
  const int64_t value_dim =
      std::clamp<int64_t>(stored.value_dim.value_or(stored.head_dim), 0, 1 << 16);
  return attention.run(
      plan, value_dim,
      [&](const auto& queries, const auto& out, const auto& with, const auto& how) {
        ops::packed_attention(plan.native, stored, queries, blocks, out, with, how);
      });
}

}  // namespace

void bind_attention(nb::module_& ops) {
  nb::class_<Plan>(ops, "AttentionPlan")
      .def("tokens", [](const Plan& plan) { return plan.native.tokens(); })
      .def("refill", refill);
  define(ops, "plan_attention", plan_attention);
  define(ops, "paged_attention", paged_attention);
  define(ops, "packed_bytes", packed_bytes);
  define(ops, "write_packed", write_packed);
  define(ops, "packed_attention", packed_attention);
}

}  // namespace pagedkv::python

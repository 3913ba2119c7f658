// The packed form: the pages of a `Cache`, in an engine's memory.
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "backend/cpu/page_layout.h"
#include "backend/cpu/write.h"
#include "base/check.h"
#include "ops/attention/plan_impl.h"
#include "ops/call_context.h"

namespace pagedkv::ops {
namespace {

constexpr int64_t kPackedAlignment = sizeof(float);

LayerSpec packed_layer(std::string_view call, const Layer& layer, int64_t block_size) {
  require(!layer.rope, call, ": the layer has a rope, but this call knows no positions; leave it ",
          "out, and rotate q and k first");
  // Every call comes here, and `concat` would take longer than the checks.
  return resolve_layer(std::string(call) + ": layer.", layer, block_size);
}

/// Rows are padded as in a block of one token. That makes a block's size tell its tokens.
int64_t token_bytes(std::string_view call, const Layer& layer) {
  const LayerSpec spec = packed_layer(call, layer, 1);
  return spec.kv_heads * spec.head_bytes;
}

struct PackedPool {
  PackedPool(std::string_view call, const Layer& layer, const TensorView& pool) {
    const Argument argument{call, "pool"};
    check_rank(argument, pool, 2, "[blocks, packed_bytes]");
    check_dtype(argument, pool, DType::kUInt8);
    check_dense_from(argument, pool, 1, "each block");
    const int64_t bytes = token_bytes(call, layer);
    blocks = pool.shape[0];
    block_size = pool.shape[1] / bytes;
    require(pool.shape[1] % bytes == 0 && block_size >= 1 && block_size <= kMaxPageSize, argument,
            " has blocks of ", pool.shape[1], " bytes, but a token of this layer takes ", bytes,
            "; size them with packed_bytes");
    const int64_t stride = blocks > 1 ? pool.strides[0] : 0;
    require((reinterpret_cast<intptr_t>(pool.data) | stride) % kPackedAlignment == 0, argument,
            " has blocks that are not aligned to ", kPackedAlignment, " bytes; align them");
    spec = packed_layer(call, layer, block_size);
    kernels = &cpu::kernels_for_pages(block_size);
    auto* memory = static_cast<std::byte*>(const_cast<void*>(pool.data));
    kv = pool.device == Device() ? cpu::arrange_in_pages(spec, block_size, *kernels, memory)
                                 : view_in_pages(spec, block_size, memory);
    kv.keys.page_stride = kv.values.page_stride = stride;
  }

  int64_t blocks;
  int64_t block_size;
  LayerSpec spec;
  const cpu::KernelSet* kernels;
  KvView kv;
};

}  // namespace

int64_t packed_bytes(const Layer& layer, int64_t block_size) {
  constexpr std::string_view kCall = "packed_bytes";
  require(block_size >= 1 && block_size <= kMaxPageSize, kCall, ": block_size is ", block_size,
          "; it must be from 1 to ", kMaxPageSize);
  return block_size * token_bytes(kCall, layer);
}

void write_packed(const Layer& layer, const TensorView& k, const std::optional<TensorView>& v,
                  const MutableTensorView& pool, const TensorView& slot_mapping,
                  const Options& options) {
  constexpr std::string_view kCall = "write_packed";
  CallContext context(kCall, {"pool", pool}, options);
  const PackedPool packed(kCall, layer, pool);
  const Indexes mapping = context.indexes("slot_mapping", slot_mapping, 1, "[tokens]");
  require(v || layer.latent, kCall, ": k is given without v; give both");
  require(!v || !layer.latent, kCall, ": the layer is latent, so its value is the front of k; ",
          "give no v");
  const auto check_tokens = [&](Argument argument, const TensorView& tokens, const Plane& plane) {
    check_shape(argument, tokens, {tokens.shape[0], packed.spec.kv_heads, plane.dim},
                "[tokens, kv_heads, dim]");
    check_attention_dtype(argument, tokens);
    check_row_for_each_slot(argument, tokens, mapping.size());
    context.check_data({{"pool", pool}}, {{argument.name, tokens}});
  };
  check_tokens({kCall, "k"}, k, packed.spec.keys);
  if (v) check_tokens({kCall, "v"}, *v, packed.spec.values);

  const SlotRoute route{mapping.list(), packed.blocks, packed.block_size, true};
  const std::vector<int64_t> checked = read_slots(kCall, route);
  if (!context.is_cpu()) {
    return cuda::run_write(kCall, packed.kv, route, k, v ? &*v : nullptr, pool.device.index,
                           options.stream);
  }
  std::vector<Slot> slots;
  slots.reserve(checked.size());
  for (const int64_t slot : checked) {
    slots.push_back(slot < 0 ? cpu::kSkipped
                             : Slot{slot / packed.block_size, slot % packed.block_size});
  }
  cpu::NewRows{packed.kv, slots, k, v ? &*v : nullptr, {}, *packed.kernels}.write_all(
      executor_of(options));
}

void packed_attention(const AttentionPlan& plan, const Layer& layer, const TensorView& q,
                      const TensorView& pool, const MutableTensorView& out,
                      const AttentionOptions& attention, const Options& options) {
  constexpr std::string_view kCall = "packed_attention";
  detail::PlanImpl& impl = detail::PlanImpl::of(kCall, plan);
  CallContext(kCall, {"pool", pool}, options).check_data({}, {{"q", q}});
  const PackedPool packed(kCall, layer, pool);
  impl.check_block_size({kCall, "pool"}, packed.block_size);
  const auto check_planned = [&](const char* name, std::optional<int64_t> wanted,
                                 std::optional<int64_t> planned) {
    if (!wanted || wanted == planned) return;
    fail(kCall, ": layer.", name, " is ", *wanted, ", but the plan has ",
         planned ? concat(*planned) : "none", "; give plan_attention the same");
  };
  check_planned("window", layer.window, impl.rule.window);
  check_planned("chunk", layer.chunk, impl.rule.chunk);
  check_shape({kCall, "q"}, q, {q.shape[0], layer.query_heads, layer.head_dim},
              "[tokens, query_heads, head_dim]");
  impl.attend({kCall, q, out, attention, {{"pool", pool}}}, packed.kv, *packed.kernels, options);
}

}  // namespace pagedkv::ops

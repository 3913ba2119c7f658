// Describes an engine's caches to the kernels.
#include <cstdint>
#include <optional>
#include <utility>

#include "base/check.h"
#include "ops/attention/plan_impl.h"
#include "ops/call_context.h"

namespace pagedkv::ops {
namespace {

constexpr std::string_view kPagedCall = "paged_attention";
constexpr size_t kSplitKeyRank = 5;

/// One dimension of a cache. Its stride counts bytes.
struct Axis {
  int64_t size = 1;
  int64_t stride = 0;
};

/// A row is `units` runs of `channels`.
struct CacheAxes {
  Axis blocks;
  Axis slots;
  Axis heads;
  Axis units;
  Axis channels;
};

CacheAxes axes_of(Argument argument, const TensorView& cache, bool split, bool is_key) {
  const auto axis = [&](size_t i) {
    return Axis{cache.shape[i], cache.shape[i] > 1 ? cache.strides[i] * size_of(cache.dtype) : 0};
  };
  if (split && is_key) {
    check_view(argument, cache);
    check_dense_from(argument, cache, kSplitKeyRank - 1, "the last dimension");
    return {axis(0), axis(3), axis(1), axis(2), axis(4)};
  }
  if (split) {
    check_rank(argument, cache, 4,
               "[blocks, heads, dim, block_size], since a key_cache of five dimensions is x-split");
    return {axis(0), axis(3), axis(1), {}, axis(2)};
  }
  const bool one_head = cache.rank == 3;
  check_rank(argument, cache, one_head ? 3 : 4, "[blocks, block_size, kv_heads, dim]");
  return {axis(0), axis(1), one_head ? Axis() : axis(2), {}, axis(cache.rank - 1)};
}

Format format_of(Argument argument, const TensorView& cache, std::optional<DType> float8) {
  if (float8) check_float8_storage(argument, cache, *float8);
  switch (float8.value_or(cache.dtype)) {
    case DType::kFloat32:
      return Format::kFloat32;
    case DType::kFloat16:
      return Format::kFloat16;
    case DType::kBFloat16:
      return Format::kBFloat16;
    case DType::kFloat8E4M3:
      return Format::kFloat8E4M3;
    case DType::kFloat8E5M2:
      return Format::kFloat8E5M2;
    default:
      fail(argument, " has dtype ", cache.dtype, "; pass it as float32, float16, bfloat16 or a ",
           "float8 type, or name the format of uint8 in kv_cache_dtype");
  }
}

/// What `kv_cache_dtype` says of the caches.
struct Storage {
  explicit Storage(std::string_view name)
      : q8_0(name == "q8_0"),
        float8(q8_0 ? std::nullopt : float8_named(kPagedCall, name, "'q8_0', ")) {}

  bool q8_0;  // It holds for each cache of uint8.
  std::optional<DType> float8;
};

int64_t q8_0_dim(Argument argument, const CacheAxes& axes) {
  require(axes.units.size == 1 && axes.channels.stride == 1 &&
              axes.channels.size % Q8Group::kBytes == 0,
          argument, " holds q8_0, so its last dimension must be dense, with ", Q8Group::kBytes,
          " bytes for each ", Q8Group::kChannels, " channels; it has ", axes.channels.size,
          " bytes with stride ", axes.channels.stride);
  return axes.channels.size / Q8Group::kBytes * Q8Group::kChannels;
}

PlaneView plane_of(Argument argument, const TensorView& cache, CacheAxes axes, Storage storage) {
  PlaneView plane;
  plane.q8_0 = storage.q8_0 && cache.dtype == DType::kUInt8;
  plane.format = plane.q8_0 ? Format::kFloat32 : format_of(argument, cache, storage.float8);
  plane.dim = plane.q8_0 ? q8_0_dim(argument, axes)
                         : checked_mul(axes.units.size, axes.channels.size, "a head size");
  require(plane.dim >= 1 && plane.dim <= kMaxLayerSize && axes.heads.size >= 1, argument, " has ",
          axes.heads.size, " heads of dim ", plane.dim,
          "; pass at least one head, with a dim from 1 to ", kMaxLayerSize);
  const int64_t element = size_of(cache.dtype);
  if (axes.channels.size > 1 && axes.channels.stride != element) {
    axes.units = std::exchange(axes.channels, {});
  }
  plane.data = static_cast<std::byte*>(const_cast<void*>(cache.data));
  plane.page_stride = axes.blocks.stride;
  plane.head_stride = axes.heads.stride;
  plane.slot_stride = axes.slots.stride;
  plane.unit_bytes = axes.channels.size * element;
  if (axes.units.size > 1) {
    require(axes.units.stride != 0, argument, " repeats one element along dim; pass a dense copy");
    plane.unit_stride = axes.units.stride;
  }
  return plane;
}

/// Gives `plane` its scale, or returns those that a kernel must look up. Without FP8 the scale is
/// ignored, as the scatters ignore it, so an engine may always pass its layer's.
cuda::HeadScales apply_scales(CallContext& context, const char* name, const Scale& scale,
                              int64_t heads, PlaneView& plane) {
  if (!is_float8(plane.format)) return {};
  MovePart part{};
  part.shape = {heads, 1, plane.dim};
  context.read_scales(name, scale, part);
  for (const float each : part.scales) check_float8_scale("paged_attention: ", name, each);
  if (part.scales.size() == 1) {
    plane.scale = part.scales[0];
    return {};
  }
  if (context.is_cpu()) plane.head_scales = part.scales.data();
  return {std::move(part.scales), part.gpu_scales};
}

bool same_scales(const cuda::HeadScales& a, const cuda::HeadScales& b) {
  return a.on_host == b.on_host && a.on_gpu.data == b.on_gpu.data &&
         a.on_gpu.stride == b.on_gpu.stride;
}

/// Whether each value is the front of its key, as in MLA.
bool is_latent(const PlaneView& keys, const PlaneView& values) {
  return keys.data == values.data && keys.format == values.format && keys.q8_0 == values.q8_0 &&
         values.dim <= keys.dim && keys.page_stride == values.page_stride &&
         keys.head_stride == values.head_stride && keys.slot_stride == values.slot_stride &&
         !keys.scattered() && !values.scattered();
}

}  // namespace

void paged_attention(const AttentionPlan& plan, const TensorView& q, const TensorView& key_cache,
                     const TensorView& value_cache, const MutableTensorView& out,
                     const AttentionOptions& attention, std::string_view kv_cache_dtype,
                     const Scale& k_scale, const Scale& v_scale, const Options& options) {
  constexpr Argument kKeys{kPagedCall, "key_cache"};
  constexpr Argument kValues{kPagedCall, "value_cache"};
  detail::PlanImpl& impl = detail::PlanImpl::of(kPagedCall, plan);
  CallContext context(kPagedCall, {kKeys.name, key_cache}, options);
  context.check_data({}, {{"q", q}, {kValues.name, value_cache}});
  const Storage storage(kv_cache_dtype);
  const bool split = key_cache.rank == kSplitKeyRank;
  const CacheAxes keys = axes_of(kKeys, key_cache, split, true);
  const CacheAxes values = axes_of(kValues, value_cache, split, false);
  require(keys.heads.size == values.heads.size, kKeys, " has ", keys.heads.size,
          " heads, but value_cache has ", values.heads.size, "; they must agree");
  require(split || keys.slots.size == impl.block_size || keys.heads.size != impl.block_size, kKeys,
          " has shape ", shape_of(key_cache),
          ", which looks like HND; pass a view with dimensions 1 and 2 swapped");
  impl.check_block_size(kKeys, keys.slots.size);
  impl.check_block_size(kValues, values.slots.size);

  KvView kv{.kv_heads = keys.heads.size,
            .keys = plane_of(kKeys, key_cache, keys, storage),
            .values = plane_of(kValues, value_cache, values, storage)};
  require(!storage.q8_0 || (!split && (kv.keys.q8_0 || kv.values.q8_0)), kPagedCall,
          ": kv_cache_dtype is 'q8_0', so at least one cache must be uint8, and neither x-split");
  auto key_scales = apply_scales(context, "k_scale", k_scale, kv.kv_heads, kv.keys);
  auto value_scales = apply_scales(context, "v_scale", v_scale, kv.kv_heads, kv.values);
  kv.latent = is_latent(kv.keys, kv.values);
  require(!kv.latent || (kv.keys.scale == kv.values.scale && same_scales(key_scales, value_scales)),
          kValues,
          " is a slice of key_cache, so one scale wrote both; pass it as k_scale and as v_scale");
  impl.attend({kPagedCall,
               q,
               out,
               attention,
               {{kKeys.name, key_cache}, {kValues.name, value_cache}},
               std::move(key_scales),
               std::move(value_scales)},
              kv, cpu::choose_kernel_set(), options);
}

}  // namespace pagedkv::ops

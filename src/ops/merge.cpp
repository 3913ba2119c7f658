#include "pagedkv/merge.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <vector>

#include "backend/cpu/formats/rows.h"
#include "backend/cpu/kernel_set.h"
#include "backend/cuda/operators.h"
#include "base/check.h"
#include "base/views.h"
#include "ops/arguments.h"

namespace pagedkv {
namespace {

constexpr std::string_view kCall = "merge_states";

void check_merge(std::span<const TensorView> outs, std::span<const TensorView> lses,
                 const TensorView& out, const TensorView& lse) {
  require(!outs.empty() && outs.size() == lses.size(), kCall, ": there are ", outs.size(),
          " outs and ", lses.size(), " lses; give one of each for every part, and at least one");
  check_view({kCall, "outs[0]"}, outs[0]);
  require(outs[0].rank == 3, kCall, ": outs[0] has shape ", shape_of(outs[0]),
          "; pass it as [tokens, heads, dim]");
  const auto shape = shape_of(outs[0]).sizes;
  const auto check_state = [&](const std::string& suffix, const TensorView& o,
                               const TensorView& l) {
    const std::string out_name = "out" + suffix;
    const std::string lse_name = "lse" + suffix;
    check_device({kCall, out_name}, o, outs[0].device);
    check_device({kCall, lse_name}, l, outs[0].device);
    check_shape({kCall, out_name}, o, shape, "[tokens, heads, dim]");
    check_attention_dtype({kCall, out_name}, o);
    check_shape({kCall, lse_name}, l, shape.first(2), "[tokens, heads]");
    check_dtype({kCall, lse_name}, l, DType::kFloat32);
  };
  check_state("", out, lse);
  check_writable({kCall, "out"}, out);
  check_writable({kCall, "lse"}, lse);
  require(!may_overlap(out, lse), kCall, ": out and lse overlap; pass separate tensors");
  for (size_t i = 0; i < outs.size(); ++i) {
    check_state(concat("s[", i, "]"), outs[i], lses[i]);
    for (const TensorView* part : {&outs[i], &lses[i]}) {
      for (const TensorView* result : {&out, &lse}) {
        require(same_view(*part, *result) || !may_overlap(*part, *result), kCall,
                ": a result overlaps part ", i, "; pass that part itself, or a separate tensor");
      }
    }
  }
}

}  // namespace

void merge_states(std::span<const TensorView> outs, std::span<const TensorView> lses,
                  const MutableTensorView& out, const MutableTensorView& lse, Stream stream) {
  check_merge(outs, lses, out, lse);
  if (ops::is_gpu({kCall, "out"}, out.device)) return cuda::run_merge(outs, lses, out, lse, stream);
  constexpr float kEmpty = -std::numeric_limits<float>::infinity();
  const cpu::RowKernels& rows = cpu::choose_kernel_set().rows;
  const int64_t dim = out.shape[2];
  std::vector<float> part(dim);
  std::vector<float> sums(dim);
  for (int64_t row = 0; row < out.shape[0] * out.shape[1]; ++row) {
    const int64_t token = row / out.shape[1];
    const int64_t head = row % out.shape[1];
    const auto lse_of = [&](size_t i) {
      return *reinterpret_cast<const float*>(address(lses[i], token, head));
    };
    float maximum = kEmpty;
    for (size_t i = 0; i < outs.size(); ++i) maximum = std::max(maximum, lse_of(i));
    float total = 0;
    std::ranges::fill(sums, 0.0F);
    for (size_t i = 0; i < outs.size(); ++i) {
      if (lse_of(i) == kEmpty) continue;  // Its output may hold anything.
      const float weight = std::exp(lse_of(i) - maximum);
      total += weight;
      rows.load(outs[i].dtype, address(outs[i], token, head), outs[i].strides[2], dim, part.data());
      for (int64_t j = 0; j < dim; ++j) sums[j] += weight * part[j];
    }
    if (total != 0) {
      for (float& sum : sums) sum /= total;
    }
    rows.store(sums.data(), dim, out.dtype, address(out, token, head), out.strides[2]);
    *reinterpret_cast<float*>(address(lse, token, head)) = maximum + std::log(total);
  }
}

}  // namespace pagedkv

// pagedkv.merge_states.
#include "pagedkv/merge.h"

#include <vector>

#include "bindings.h"
#include "tensor.h"

namespace pagedkv::python {
namespace {

struct Parts {
  Parts(nb::handle list, Argument argument, CallStream& stream) {
    for (const nb::handle item : to_items(list, argument, "a list of tensors")) {
      views.push_back(tensors.emplace_back(Tensor::input(item, argument, stream)).view());
    }
    if (tensors.empty()) refuse(argument, "is empty; pass at least one part");
  }

  std::vector<Tensor> tensors;
  std::vector<TensorView> views;
};

nb::tuple merge(nb::handle outs, nb::handle lses) {
  CallStream stream;
  const Parts out_parts(outs, {"merge_states", "outs"}, stream);
  const Parts lse_parts(lses, {"merge_states", "lses"}, stream);
  const Tensor& first = out_parts.tensors.front();
  const Tensor out = Tensor::empty(first.place(), first.dtype(), first.shape(), stream);
  const Tensor lse =
      Tensor::empty(first.place(), DType::kFloat32, lse_parts.tensors[0].shape(), stream);
  stream.run([&](Stream on) {
    merge_states(out_parts.views, lse_parts.views, out.mutable_view(), lse.mutable_view(), on);
  });
  return nb::make_tuple(out.object(), lse.object());
}

}  // namespace

void bind_merge(nb::module_& module) {
  module.def("merge_states", merge, any("outs"), any("lses"),
             "Joins attention results over disjoint sets of keys into the result over all.\n\n"
             "On a GPU the call only enqueues its work, on torch's current stream. Any\n"
             "threads may call it at once.\n\n"
             "Args:\n"
             "    outs: The output of each part, [tokens, heads, dim].\n"
             "    lses: The natural log-sum-exp of each part, [tokens, heads] of float32.\n"
             "        Minus infinity marks a part as empty for that query.\n\n"
             "Returns:\n"
             "    The joined output and its log-sum-exp.\n\n"
             "Raises:\n"
             "    InvalidArgument: For no parts, or devices, shapes and dtypes that disagree.");
}

}  // namespace pagedkv::python

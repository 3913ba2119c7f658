// pagedkv.Step.
#include <array>
#include <cstring>
#include <optional>
#include <vector>

#include "bindings.h"
#include "handles.h"

namespace pagedkv::python {
namespace {

template <class T>
nb::object to_numpy(const std::vector<T>& values, DType dtype,
                    std::initializer_list<int64_t> shape) {
  const Tensor result = Tensor::empty(dtype, shape);
  if (!values.empty()) std::memcpy(result.mutable_view().data, values.data(), result.bytes());
  return result.object();
}

template <class T>
nb::object to_numpy(const std::vector<T>& values) {
  return to_numpy(values, sizeof(T) == 4 ? DType::kInt32 : DType::kInt64, {std::ssize(values)});
}

// These wait while another thread attends, and that thread may need the GIL to handle signals.
bool is_open(const StepHandle& self) {
  return without_gil([&] { return self.step.is_open(); });
}

nb::object positions(const StepHandle& self) {
  return to_numpy(without_gil([&] { return self.step.positions(); }));
}

nb::object page_table(const StepHandle& self) {
  const PageTable table = without_gil([&] { return self.step.page_table(); });
  return nb::module_::import_("pagedkv._page_table")
      .attr("PageTable")(to_numpy(table.copies, DType::kInt64, {std::ssize(table.copies), 2}),
                         to_numpy(table.slots), to_numpy(table.indptr), to_numpy(table.indices),
                         to_numpy(table.last_page_len));
}

void write(StepHandle& self, nb::handle layer, nb::handle k, nb::handle v) {
  const int64_t index = to_int(layer, {"write", "layer"});
  CallStream stream = self.call_stream();
  const Tensor keys = Tensor::input(k, {"write", "k"}, stream);
  const std::optional<Tensor> values = optional_input(v, {"write", "v"}, stream);
  stream.run([&](Stream) { self.step.write(index, keys.view(), view_of(values)); });
}

nb::object attend(StepHandle& self, nb::handle layer, nb::handle q, nb::handle k, nb::handle v,
                  nb::handle scale, nb::handle softcap, nb::handle sink_logits,
                  nb::handle alibi_slopes, nb::handle ignore_bidirectional, nb::handle out,
                  nb::handle return_lse) {
  const size_t index = to_index(layer, {"attend", "layer"}, self.model->layers.size(), "layers");
  const Layer& shape = self.model->layers[index];
  CallStream stream = self.call_stream();
  const Tensor queries = Tensor::input(q, {"attend", "q"}, stream);
  const std::optional<Tensor> keys = optional_input(k, {"attend", "k"}, stream);
  const std::optional<Tensor> values = optional_input(v, {"attend", "v"}, stream);
  const std::optional<Tensor> sinks =
      optional_input(sink_logits, {"attend", "sink_logits"}, stream);
  const std::optional<Tensor> slopes =
      optional_input(alibi_slopes, {"attend", "alibi_slopes"}, stream);
  AttendOptions options{
      .scale = unless_none(to_double, scale, {"attend", "scale"}),
      .softcap = unless_none(to_double, softcap, {"attend", "softcap"}),
      .sink_logits = view_of(sinks),
      .alibi_slopes = view_of(slopes),
      .ignore_bidirectional = to_bool(ignore_bidirectional, {"attend", "ignore_bidirectional"})};

  const std::array sizes{self.tokens, shape.query_heads, shape.value_dim.value_or(shape.head_dim)};
  const Tensor result = out.is_none()
                            ? Tensor::empty(queries.place(), queries.dtype(), sizes, stream)
                            : Tensor::output(out, {"attend", "out"}, stream);
  std::optional<Tensor> lse;
  if (to_bool(return_lse, {"attend", "return_lse"})) {
    lse = Tensor::empty(result.place(), DType::kFloat32, std::span(sizes).first(2), stream);
    options.lse = lse->mutable_view();
  }
  stream.run([&](Stream) {
    self.step.attend(static_cast<int64_t>(index), queries.view(), view_of(keys), view_of(values),
                     result.mutable_view(), options);
  });
  if (lse) return nb::make_tuple(result.object(), lse->object());
  return result.object();
}

nb::object state(const StepHandle& self, nb::handle i) {
  const size_t index = to_index(i, {"state", "i"}, self.model->states.size(), "states");
  const Model::StateType& type = self.model->states[index];
  std::vector<int64_t> shape{self.sequences};
  shape.insert(shape.end(), type.shape.begin(), type.shape.end());
  CallStream stream = self.call_stream();
  const Tensor result = Tensor::empty({type.kind, self.model->device}, type.dtype, shape, stream);
  stream.run([&](Stream) { self.step.state(static_cast<int64_t>(index), result.mutable_view()); });
  return result.object();
}

void set_state(StepHandle& self, nb::handle i, nb::handle values) {
  const int64_t index = to_int(i, {"set_state", "i"});
  CallStream stream = self.call_stream();
  const Tensor tensor = Tensor::input(values, {"set_state", "values"}, stream);
  stream.run([&](Stream) { self.step.set_state(index, tensor.view()); });
}

void commit(StepHandle& self, nb::handle accept) {
  constexpr Argument kAccept{"commit", "accept"};
  if (accept.is_none()) return without_gil([&] { self.step.commit(); });
  const auto entries = to_pairs(accept, kAccept, "a dict from sequences to lists of indexes");
  std::vector<std::vector<int64_t>> paths;
  std::vector<Accept> accepted;
  accepted.reserve(entries.size());
  for (const auto& [key, value] : entries) {
    accepted.push_back({&to_sequence(key, {"commit", "a key of accept"}),
                        paths.emplace_back(to_ints(value, kAccept))});
  }
  without_gil([&] { self.step.commit(accepted); });
}

void abort(StepHandle& self) {
  without_gil([&] { self.step.abort(); });
}

void leave(StepHandle& self, nb::handle error_type, nb::handle /*error*/, nb::handle /*trace*/) {
  without_gil([&] {
    try {
      if (error_type.is_none() && self.step.is_open()) self.step.commit();
    } catch (...) {
      // A refused commit leaves the step open, but the `with` block has ended and cannot retry.
      self.step.abort();
      throw;
    }
    self.step.abort();
  });
}

nb::str describe_step(const StepHandle& self) {
  return nb::str("<pagedkv.Step of {} tokens in {} sequences, {}>")
      .format(self.tokens, self.sequences, is_open(self) ? "open" : "ended");
}

}  // namespace

void bind_step(nb::module_& module) {
  const auto optional = [](const char* name) { return nb::arg(name) = nb::none(); };
  nb::class_<StepHandle>(
      module, "Step", nb::is_weak_referenceable(), nb::is_final(),
      nb::dynamic_attr(),  // For what pagedkv/_traced_step.py attaches.
      "One forward pass over a batch, as a transaction. `Cache.step` opens one.\n\n"
      "Leaving `with` commits it, or aborts it on an exception; dropping it aborts it.\n"
      "Tensors hold the new tokens of the batch's sequences in order. They must be on\n"
      "the cache's device, and on a GPU calls only enqueue their work.\n\n"
      "A bad index or tensor raises InvalidArgument and leaves the step open. Once the\n"
      "step has ended, every call but `abort` and `is_open` raises it too. Calls from\n"
      "several threads take turns; different steps run at once.")
      .def("__enter__", [](nb::handle_t<StepHandle> self) { return nb::borrow(self); })
      .def("__exit__", leave, any("error_type"), any("error"), any("traceback"))
      .def("__repr__", describe_step)
      .def_prop_ro("positions", positions, "The position of each new token, as NumPy int64.")
      .def_prop_ro("is_open", is_open,
                   "False once the step is committed or aborted, and in a forked child process.")
      .def("write", write, any("layer"), any("k"), optional("v"),
           "Stores a layer's new keys and values without attending.\n\n"
           "Args:\n"
           "    layer: The index of the layer.\n"
           "    k: The keys, [tokens, kv_heads, head_dim].\n"
           "    v: The values, [tokens, kv_heads, value_dim]. A latent layer takes none.")
      .def("attend", attend, any("layer"), any("q"), optional("k"), optional("v"), nb::kw_only(),
           optional("scale"), optional("softcap"), optional("sink_logits"),
           optional("alibi_slopes"), any("ignore_bidirectional") = false, optional("out"),
           any("return_lse") = false,
           "Writes `k` and `v` if they are given, then computes attention for `q`.\n\n"
           "Attention is causal, except within the step's `bidirectional` ranges. Tensors\n"
           "are float32, float16 or bfloat16, with any strides.\n\n"
           "Args:\n"
           "    layer: The index of the layer.\n"
           "    q: The queries, [tokens, query_heads, head_dim].\n"
           "    k: The keys, [tokens, kv_heads, head_dim]. Leave them out if the layer, or\n"
           "        the one that it shares, has already been written in this step.\n"
           "    v: The values, [tokens, kv_heads, value_dim]. A latent layer takes none.\n"
           "    scale: Multiplies each dot product. The default is 1 / sqrt(head_dim).\n"
           "    softcap: Turns each score into softcap * tanh(score / softcap).\n"
           "    sink_logits: Gives each head one more logit in its softmax, unscaled and\n"
           "        with no value. It is [query_heads].\n"
           "    alibi_slopes: Subtracts from each score its head's slope times the distance\n"
           "        between the query and the key. It is [query_heads].\n"
           "    ignore_bidirectional: Makes this call causal even within those ranges.\n"
           "    out: Receives the result, and may be `q`. The default is a new tensor of\n"
           "        q's dtype, from NumPy or torch as `q` is.\n"
           "    return_lse: Also returns the natural log-sum-exp of the scores.\n\n"
           "Returns:\n"
           "    The output, [tokens, query_heads, value_dim]. With `return_lse`, a pair of\n"
           "    that and the log-sum-exp, [tokens, query_heads] of float32.")
      .def("state", state, any("i"),
           "Returns a copy of state `i` as it was before the step, [sequences, ...].\n\n"
           "The copy is on the cache's device.")
      .def("set_state", set_state, any("i"), any("values"),
           "Sets what a recurrent state will be after the step.\n\n"
           "Args:\n"
           "    i: The index of the state in the cache's `states`.\n"
           "    values: The new state, [sequences, ...]. In a `per_token` step it is the\n"
           "        state after each token, [tokens, ...].")
      .def("page_table", page_table,
           "Returns the pages to copy, write and read, for tensors that the caller owns.\n\n"
           "Raises:\n"
           "    InvalidArgument: Unless the cache's device is \"external\".")
      .def("commit", commit, optional("accept"),
           "Ends the step, and makes the new tokens part of their sequences.\n\n"
           "Args:\n"
           "    accept: Maps a sequence to the indexes of its new tokens that stay, as a\n"
           "        path from a root. A sequence that is not named keeps them all, so a\n"
           "        tree that branches must be named.\n\n"
           "Raises:\n"
           "    InvalidArgument: For a bad path. Also for a layer or a state that was not\n"
           "        written, which aborts the step.\n"
           "    CannotRewind: For a path that ends where no state was set, or inside a\n"
           "        bidirectional range.")
      .def("abort", abort,
           "Ends the step, and leaves every sequence as it was. Calling it again is fine.")
      .attr("__module__") = "pagedkv";
}

}  // namespace pagedkv::python

// pagedkv.Sequence.
#include <string>
#include <utility>
#include <vector>

#include "bindings.h"
#include "handles.h"

namespace pagedkv::python {
namespace {

nb::list tokens(const SequenceHandle& self) {
  nb::list ids;
  for (const Token id : self.sequence.tokens()) ids.append(id);
  return ids;
}

SequenceHandle fork(const SequenceHandle& self, nb::handle at) {
  return {self.sequence.fork(unless_none(to_int, at, {"fork", "at"})), self.model};
}

void truncate(SequenceHandle& self, nb::handle length) {
  self.sequence.truncate(to_int(length, {"truncate", "length"}));
}

int64_t rewind_point(const SequenceHandle& self, nb::handle at) {
  return self.sequence.rewind_point(to_int(at, {"rewind_point", "at"}));
}

void slide(SequenceHandle& self, nb::handle window, nb::handle sinks) {
  self.sequence.slide(to_int(window, {"slide", "window"}), to_int(sinks, {"slide", "sinks"}));
}

void keep(SequenceHandle& self, nb::handle ranges) {
  self.sequence.keep(to_ranges(ranges, {"keep", "ranges"}));
}

std::pair<Tensor, Tensor> read_outputs(nb::handle out, const Layer& layer, int64_t tokens,
                                       CallStream& stream) {
  if (out.is_none()) {
    const auto empty = [&](int64_t dim) {
      return Tensor::empty(DType::kFloat32, {tokens, layer.kv_heads, dim});
    };
    return {empty(layer.head_dim), empty(layer.value_dim.value_or(layer.head_dim))};
  }
  const nb::tuple pair = to_items(out, {"read", "out"}, "(keys, values)");
  if (pair.size() != 2) refuse({"read", "out"}, out, "(keys, values)");
  return {Tensor::output(pair[0], {"read", "out[0]"}, stream),
          Tensor::output(pair[1], {"read", "out[1]"}, stream)};
}

nb::tuple read(const SequenceHandle& self, nb::handle layer, nb::handle start, nb::handle stop,
               nb::handle out) {
  const int64_t length = self.sequence.length();
  const size_t index = to_index(layer, {"read", "layer"}, self.model->layers.size(), "layers");
  const Range range{to_int(start, {"read", "start"}),
                    unless_none(to_int, stop, {"read", "stop"}).value_or(length)};
  if (range.start < 0 || range.start > range.stop || range.stop > length) {
    refuse({"read", "start and stop"},
           "are " + std::to_string(range.start) + " and " + std::to_string(range.stop) +
               "; pass 0 <= start <= stop <= " + std::to_string(length) + ", the length");
  }
  CallStream stream;
  const auto outputs =
      read_outputs(out, self.model->layers[index], range.stop - range.start, stream);
  stream.run([&](Stream on) {
    self.sequence.read(static_cast<int64_t>(index), range, outputs.first.mutable_view(),
                       outputs.second.mutable_view(), on);
  });
  return nb::make_tuple(outputs.first.object(), outputs.second.object());
}

void save(const SequenceHandle& self, nb::handle path) {
  const std::string name = to_path(path, {"save", "path"});
  without_gil([&] { self.sequence.save(name); });
}

nb::str describe_sequence(const SequenceHandle& self) {
  try {
    return nb::str("<pagedkv.Sequence of {} tokens>").format(self.sequence.length());
  } catch (const InvalidArgument&) {
    return nb::str("<pagedkv.Sequence, closed>");
  }
}

}  // namespace

Sequence& to_sequence(nb::handle value, Argument argument) {
  static const nb::handle kType = nb::type<SequenceHandle>();  // It is final.
  if (!value.type().is(kType) || !nb::inst_ready(value)) {
    refuse(argument, value, "a sequence from cache.sequence() or fork()");
  }
  return nb::inst_ptr<SequenceHandle>(value)->sequence;
}

void bind_sequence(nb::module_& module) {
  nb::class_<SequenceHandle>(
      module, "Sequence", nb::is_weak_referenceable(), nb::is_final(),
      "One history of tokens, from `Cache.sequence` or `fork`.\n\n"
      "Dropping the last reference closes it. After that every call but `close`\n"
      "and `is_open` raises InvalidArgument, as does a position outside 0 to `len`.\n"
      "Any threads may use it at once. Inside an open step it shows its committed\n"
      "state, can be forked, read and saved, and refuses changes.")
      .def(
          "__len__", [](const SequenceHandle& self) { return self.sequence.length(); },
          "The next position. Tokens that slid out of view still count.")
      .def("__bool__", [](const SequenceHandle&) { return true; })
      .def("__repr__", describe_sequence)
      .def_prop_ro("tokens", tokens, "The ids of the leading part that other sequences can reuse.")
      .def_prop_ro(
          "is_open", [](const SequenceHandle& self) { return self.sequence.is_open(); },
          "False once it is closed, and in a child process.")
      .def("fork", fork, nb::arg("at") = nb::none(),
           "A sequence that shares the first `at` tokens, all by default. It copies nothing.\n\n"
           "Raises CannotRewind unless `rewind_point(at) == at`.")
      .def("truncate", truncate, any("length"),
           "Drops the tokens from position `length` on.\n\n"
           "Raises CannotRewind unless `rewind_point(length) == length`.")
      .def("rewind_point", rewind_point, any("at"),
           "The greatest position up to `at` that `fork` and `truncate` accept. 0 always works.")
      .def("slide", slide, any("window"), nb::kw_only(), any("sinks") = 0,
           "From now on a query sees the first `sinks` tokens and the latest `window - sinks`.\n\n"
           "Raises InvalidArgument unless 0 <= sinks < window, for a slide wider than an earlier\n"
           "one, and for device \"external\".")
      .def("keep", keep, any("ranges"),
           "From now on queries see only these (start, stop) ranges and the tokens that follow.\n\n"
           "What was hidden stays hidden, and positions stay as they are. Raises InvalidArgument\n"
           "in a cache with recurrent state, and for device \"external\".")
      .def("read", read, any("layer"), any("start") = 0, nb::arg("stop") = nb::none(),
           nb::kw_only(), nb::arg("out") = nb::none(),
           "The committed (keys, values) as stored, each [tokens, kv_heads, dim].\n\n"
           "They are NumPy float32, unless `out` gives a pair of tensors to fill. Those on the\n"
           "cache's GPU are filled on torch's current stream, and the call does not wait.\n\n"
           "Raises InvalidArgument for a range that is no longer held, a wrong `out`, and for\n"
           "device \"external\".")
      .def("save", save, any("path"),
           "Writes all that is needed to go on, for `Cache.load`.\n\n"
           "The file replaces `path` all at once, and is on the disk when this returns.\n"
           "Raises IoError, or InvalidArgument for device \"external\".")
      .def(
          "close", [](SequenceHandle& self) { self.sequence.close(); },
          "Gives the pages back. Those with token ids stay cached for reuse.\n\n"
          "Closing twice is fine. Raises InvalidArgument inside an open step.")
      .attr("__module__") = "pagedkv";
}

}  // namespace pagedkv::python

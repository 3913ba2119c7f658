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
      "One history of tokens in a cache. `Cache.sequence` and `fork` make one.\n\n"
      "Dropping the last reference closes it. After that every call but `close` and\n"
      "`is_open` raises InvalidArgument, as does a position outside 0 to `len(seq)`.\n"
      "Any threads may use it at once. Inside an open step it shows its committed\n"
      "state, can be forked, read and saved, and refuses changes.")
      .def(
          "__len__", [](const SequenceHandle& self) { return self.sequence.length(); },
          "The position of the next token. Tokens that are hidden still count.")
      .def("__bool__", [](const SequenceHandle&) { return true; })
      .def("__repr__", describe_sequence)
      .def_prop_ro("tokens", tokens,
                   "The ids of the leading tokens that other sequences can reuse.")
      .def_prop_ro(
          "is_open", [](const SequenceHandle& self) { return self.sequence.is_open(); },
          "False once the sequence is closed, and in a forked child process.")
      .def("fork", fork, nb::arg("at") = nb::none(),
           "Returns a new sequence that shares the first `at` tokens, all by default.\n\n"
           "It copies no keys or values, needs no free page, and has the same `slide`.\n\n"
           "Raises:\n"
           "    CannotRewind: Unless `rewind_point(at) == at`.")
      .def("truncate", truncate, any("length"),
           "Drops the tokens from position `length` on.\n\n"
           "Raises:\n"
           "    CannotRewind: Unless `rewind_point(length) == length`.")
      .def("rewind_point", rewind_point, any("at"),
           "Returns the greatest position up to `at` that `fork` and `truncate` accept.\n\n"
           "With full attention that is `at` itself. A window, a chunk, a recurrent state\n"
           "or a bidirectional range can make it less. Position 0 is always accepted.")
      .def("slide", slide, any("window"), nb::kw_only(), any("sinks") = 0,
           "Starts a sliding window, and releases the pages that fall out of it.\n\n"
           "Args:\n"
           "    window: The most tokens that a query sees from now on, counting its own.\n"
           "    sinks: How many of those are the sequence's first tokens. The rest are the\n"
           "        latest ones.\n\n"
           "Raises:\n"
           "    InvalidArgument: Unless 0 <= sinks < window; for a wider window than an\n"
           "        earlier call gave; and on device \"external\".")
      .def("keep", keep, any("ranges"),
           "Hides every token outside `ranges`, a list of (start, stop) positions.\n\n"
           "Queries from now on see those ranges and the tokens that come later. What was\n"
           "hidden stays hidden, and positions do not change.\n\n"
           "Raises:\n"
           "    InvalidArgument: In a cache with recurrent state, and on device \"external\".")
      .def("read", read, any("layer"), any("start") = 0, nb::arg("stop") = nb::none(),
           nb::kw_only(), nb::arg("out") = nb::none(),
           "Returns a layer's committed (keys, values), each [tokens, kv_heads, dim].\n\n"
           "Keys come as they are stored, so after the layer's `rope`.\n\n"
           "Args:\n"
           "    layer: The index of the layer.\n"
           "    start: The first position to read.\n"
           "    stop: The position at which to stop. The default is the sequence's length.\n"
           "    out: A pair of tensors to fill. The default is new NumPy float32 arrays.\n"
           "        Tensors on the cache's GPU are filled on torch's current stream, and\n"
           "        the call does not wait for that.\n\n"
           "Raises:\n"
           "    InvalidArgument: For positions that are no longer held, for a wrong `out`,\n"
           "        and on device \"external\".")
      .def("save", save, any("path"),
           "Writes the committed state to a file, from which `Cache.load` can continue.\n\n"
           "The file replaces `path` atomically, and is on the disk when this returns.\n\n"
           "Raises:\n"
           "    IoError: If the file cannot be written.\n"
           "    InvalidArgument: On device \"external\".")
      .def(
          "close", [](SequenceHandle& self) { self.sequence.close(); },
          "Releases the sequence's pages. Those with token ids stay cached for reuse.\n\n"
          "Closing twice is fine.\n\n"
          "Raises:\n"
          "    InvalidArgument: Inside an open step.")
      .attr("__module__") = "pagedkv";
}

}  // namespace pagedkv::python

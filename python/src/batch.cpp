#include "batch.h"

#include <utility>

#include "handles.h"

namespace pagedkv::python {
namespace {

int64_t size_of(const Append& append) { return append.count + std::ssize(append.tokens); }

/// The number of ids in `value`. Of a flat list, array or tensor it reads only the first.
int64_t count_ids(nb::handle value, Argument argument) {
  if (PyList_CheckExact(value.ptr()) || PyTuple_CheckExact(value.ptr())) {
    const int64_t size = Py_SIZE(value.ptr());
    if (size > 0 && PyLong_CheckExact(nb::object(value[0]).ptr())) return size;
  } else if (const int64_t size =
                 PySequence_Check(value.ptr()) != 0 ? PyObject_Size(value.ptr()) : 0;
             size > 1) {
    const nb::object head = nb::steal(PySequence_GetSlice(value.ptr(), 0, 1));
    if (head.is_valid() && to_ints(head, argument).size() == 1) return size;
  }
  PyErr_Clear();
  return std::ssize(to_ints(value, argument));
}

}  // namespace

Batch::Batch(nb::handle batch, const char* call, bool with_ids) {
  if (!PyDict_CheckExact(batch.ptr())) {
    for (auto& [key, value] :
         to_pairs(batch, {call, "batch"}, "a dict from sequences to counts or token ids")) {
      add(std::move(key), value, call, with_ids);
    }
    return;
  }
  sequences_.reserve(PyDict_Size(batch.ptr()));
  appends_.reserve(PyDict_Size(batch.ptr()));
  PyObject* key = nullptr;
  PyObject* value = nullptr;
  for (Py_ssize_t at = 0; PyDict_Next(batch.ptr(), &at, &key, &value) != 0;) {
    add(nb::borrow(key), nb::borrow(value), call, with_ids);
  }
}

void Batch::add(nb::object key, nb::handle value, const char* call, bool with_ids) {
  const Argument ids{call, "the token ids in batch"};
  Append& append = appends_.emplace_back();
  append.sequence = &to_sequence(sequences_.emplace_back(std::move(key)), {call, "a key of batch"});
  if (!PyList_CheckExact(value.ptr()) && is_scalar(value)) {
    append.count = to_int(value, {call, "a count in batch"});
  } else if (with_ids) {
    append.tokens = lists_.emplace_back(to_ints(value, ids));
  } else {
    append.count = count_ids(value, ids);
  }
}

void Batch::set_parents(nb::handle parents) {
  constexpr Argument kParents{"step", "parents"};
  for (const auto& [key, value] : to_pairs(parents, kParents, "a dict from sequences to lists")) {
    Append& append = append_of(to_sequence(key, {"step", "a key of parents"}), kParents);
    append.parents = lists_.emplace_back(to_ints(value, kParents));
    // C++ would take an empty list for a chain.
    if (append.parents.empty() && size_of(append) > 0) {
      refuse(kParents, "holds an empty list; pass one parent for each new token");
    }
  }
}

void Batch::set_bidirectional(nb::handle ranges) {
  constexpr Argument kRanges{"step", "bidirectional"};
  for (const auto& [key, value] :
       to_pairs(ranges, kRanges, "a dict from sequences to lists of (start, stop)")) {
    Append& append = append_of(to_sequence(key, {"step", "a key of bidirectional"}), kRanges);
    append.bidirectional =
        ranges_.emplace_back(to_ranges(value, {"step", "a value of bidirectional"}));
  }
}

int64_t Batch::tokens() const {
  int64_t total = 0;
  for (const Append& append : appends_) total += size_of(append);
  return total;
}

Append& Batch::append_of(const Sequence& sequence, Argument argument) {
  // Other arguments mostly name the sequences in the batch's own order.
  if (next_ < appends_.size() && appends_[next_].sequence == &sequence) return appends_[next_++];
  if (by_sequence_.empty()) {
    by_sequence_.reserve(appends_.size());
    for (Append& append : appends_) by_sequence_.emplace(append.sequence, &append);
  }
  const auto found = by_sequence_.find(&sequence);
  if (found == by_sequence_.end()) refuse(argument, "names a sequence that is not in the batch");
  return *found->second;
}

}  // namespace pagedkv::python

#include "arguments.h"

#include <memory>
#include <optional>

#include "array_types.h"
#include "pagedkv/error.h"

namespace pagedkv::python {
namespace {

std::string describe(nb::handle value) {
  constexpr size_t kLongest = 60;
  const nb::object text = nb::steal(PyObject_Repr(value.ptr()));
  const char* utf8 = text.is_valid() ? PyUnicode_AsUTF8AndSize(text.ptr(), nullptr) : nullptr;
  if (utf8 != nullptr && std::string_view(utf8).size() <= kLongest) return utf8;
  PyErr_Clear();
  return std::string("of type ") + nb::inst_name(value).c_str();
}

/// Replaces the pending Python error, unless it is an interrupt or the like.
[[noreturn]] void refuse_instead(Argument argument, nb::handle value, std::string_view wanted) {
  if (PyErr_ExceptionMatches(PyExc_Exception) == 0) throw nb::python_error();
  PyErr_Clear();
  refuse(argument, value, wanted);
}

/// Reads a dense NumPy row of int64 without making a Python number of each item.
std::optional<std::vector<int64_t>> copy_int64_row(nb::handle value) {
  if (!is_numpy_array(value)) return std::nullopt;
  Py_buffer buffer;
  if (PyObject_GetBuffer(value.ptr(), &buffer, PyBUF_ND | PyBUF_FORMAT) != 0) {
    PyErr_Clear();
    return std::nullopt;
  }
  const std::unique_ptr<Py_buffer, void (*)(Py_buffer*)> release(&buffer, PyBuffer_Release);
  // A row that is unaligned, or in the other byte order, has a prefix in its format.
  const std::string_view format = buffer.format;
  if (buffer.ndim != 1 || buffer.itemsize != 8 || (format != "l" && format != "q")) {
    return std::nullopt;
  }
  const auto* first = static_cast<const int64_t*>(buffer.buf);
  return std::vector(first, first + buffer.shape[0]);
}

/// Reads a list or a tuple of plain integers, during which no Python code can run and change it.
std::optional<std::vector<int64_t>> copy_plain_ints(nb::handle value) {
  const bool is_list = PyList_CheckExact(value.ptr());
  if (!is_list && !PyTuple_CheckExact(value.ptr())) return std::nullopt;
  std::vector<int64_t> ints(Py_SIZE(value.ptr()));
  for (Py_ssize_t i = 0; i < std::ssize(ints); ++i) {
    PyObject* item = is_list ? PyList_GetItem(value.ptr(), i) : PyTuple_GetItem(value.ptr(), i);
    if (!PyLong_CheckExact(item)) return std::nullopt;
    int overflow = 0;
    ints[i] = PyLong_AsLongLongAndOverflow(item, &overflow);
    if (overflow != 0) return std::nullopt;
  }
  return ints;
}

Range to_range(nb::handle value, const char* call) {
  const Argument range{call, "a range"};
  if (PyRange_Check(value.ptr())) {
    if (to_int(value.attr("step"), range) != 1) refuse(range, value, "one with a step of 1");
    return {to_int(value.attr("start"), range), to_int(value.attr("stop"), range)};
  }
  const nb::tuple ends = to_items(value, range, "(start, stop)");
  if (ends.size() != 2) refuse(range, value, "(start, stop)");
  return {to_int(ends[0], {call, "a start"}), to_int(ends[1], {call, "a stop"})};
}

}  // namespace

void refuse(Argument argument, std::string_view problem) {
  throw InvalidArgument(std::string(argument.call) + ": " + argument.name + " " +
                        std::string(problem));
}

void refuse(Argument argument, nb::handle value, std::string_view wanted) {
  refuse(argument, "is " + describe(value) + "; pass " + std::string(wanted));
}

nb::object to_message(std::string_view text) {
  return nb::steal(PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "backslashreplace"));
}

int64_t to_int(nb::handle value, Argument argument) {
  if (PyBool_Check(value.ptr())) refuse(argument, value, "an integer");
  int overflow = 0;
  const int64_t result = PyLong_AsLongLongAndOverflow(value.ptr(), &overflow);
  if (overflow != 0) refuse(argument, value, "an integer that fits in 64 signed bits");
  if (result == -1 && PyErr_Occurred() != nullptr) refuse_instead(argument, value, "an integer");
  return result;
}

double to_double(nb::handle value, Argument argument) {
  const double result = PyFloat_AsDouble(value.ptr());
  if (result == -1 && PyErr_Occurred() != nullptr) refuse_instead(argument, value, "a number");
  return result;
}

bool to_bool(nb::handle value, Argument argument) {
  if (PyBool_Check(value.ptr())) return value.is(Py_True);
  if (PyNumber_Check(value.ptr()) == 0) refuse(argument, value, "True or False");
  const int result = PyObject_IsTrue(value.ptr());
  if (result < 0) refuse_instead(argument, value, "True or False");
  return result != 0;
}

std::string to_text(nb::handle value, Argument argument) {
  Py_ssize_t size = 0;
  const char* text = PyUnicode_AsUTF8AndSize(value.ptr(), &size);
  if (text == nullptr) refuse_instead(argument, value, "a string");
  return {text, static_cast<size_t>(size)};
}

std::string to_path(nb::handle value, Argument argument) {
  PyObject* encoded = nullptr;
  if (PyUnicode_FSConverter(value.ptr(), &encoded) == 0) {
    refuse_instead(argument, value, "a path");
  }
  return nb::steal<nb::bytes>(encoded).c_str();
}

nb::tuple to_items(nb::handle value, Argument argument, std::string_view wanted) {
  const nb::object iterator = nb::steal(PyObject_GetIter(value.ptr()));
  if (!iterator.is_valid()) refuse_instead(argument, value, wanted);
  return nb::tuple(iterator);
}

std::vector<std::pair<nb::object, nb::object>> to_pairs(nb::handle value, Argument argument,
                                                        std::string_view wanted) {
  std::vector<std::pair<nb::object, nb::object>> pairs;
  if (PyDict_CheckExact(value.ptr())) {  // A tuple for each item would keep the collector busy.
    pairs.reserve(PyDict_Size(value.ptr()));
    for (const auto [key, item] : nb::borrow<nb::dict>(value)) {
      pairs.emplace_back(nb::borrow(key), nb::borrow(item));
    }
    return pairs;
  }
  const nb::object items = nb::steal(PyMapping_Items(value.ptr()));
  if (!items.is_valid()) refuse_instead(argument, value, wanted);
  for (const nb::handle item : items) pairs.emplace_back(item[0], item[1]);
  return pairs;
}

std::vector<int64_t> to_ints(nb::handle value, Argument argument) {
  if (auto ints = copy_plain_ints(value)) return std::move(*ints);
  if (auto row = copy_int64_row(value)) return std::move(*row);
  constexpr std::string_view kWanted = "integers in a list or a 1-D tensor";
  nb::object list = nb::borrow(value);
  if (!PyList_Check(value.ptr()) && !PyTuple_Check(value.ptr())) {
    if (!nb::hasattr(value, "tolist") && nb::hasattr(value, "__dlpack__")) {
      try {
        list = nb::module_::import_("numpy").attr("from_dlpack")(value);
      } catch (nb::python_error& error) {
        error.restore();
        refuse_instead(argument, value, "integers in a list or a 1-D tensor on the CPU");
      }
    }
    if (nb::hasattr(list, "tolist")) list = list.attr("tolist")();
    if (PySequence_Check(list.ptr()) == 0 || PyUnicode_Check(list.ptr())) {
      refuse(argument, value, kWanted);
    }
  }
  const nb::tuple items = to_items(list, argument, kWanted);
  const std::string element = std::string("an element of ") + argument.name;
  std::vector<int64_t> result;
  result.reserve(items.size());
  for (const nb::handle item : items) {
    // A row of a 2-D tensor is a list by now.
    if (PyList_Check(item.ptr())) refuse(argument, "has more than one dimension; pass one row");
    result.push_back(to_int(item, {argument.call, element.c_str()}));
  }
  return result;
}

std::vector<Range> to_ranges(nb::handle value, Argument argument) {
  std::vector<Range> ranges;
  for (const nb::handle item : to_items(value, argument, "a list of (start, stop)")) {
    ranges.push_back(to_range(item, argument.call));
  }
  return ranges;
}

bool is_scalar(nb::handle value) {
  if (PyLong_Check(value.ptr())) return true;
  if (PyNumber_Check(value.ptr()) == 0) return false;
  const nb::int_ zero(0);
  return nb::getattr(value, "ndim", zero).equal(zero);
}

size_t to_index(nb::handle value, Argument argument, size_t count, const char* things) {
  const int64_t index = to_int(value, argument);
  if (index < 0 || static_cast<size_t>(index) >= count) {
    refuse(argument, "is " + std::to_string(index) + ", but the cache has " +
                         std::to_string(count) + " " + things + ", numbered from 0");
  }
  return static_cast<size_t>(index);
}

}  // namespace pagedkv::python

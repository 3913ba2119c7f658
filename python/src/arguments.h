// Python values to C++ ones. Each conversion throws InvalidArgument, naming the argument.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "pagedkv/sequence.h"

namespace pagedkv::python {

namespace nb = nanobind;

/// Names an argument in an error.
struct Argument {
  const char* call;
  const char* name;
};

/// Throws InvalidArgument: "call: name problem".
[[noreturn]] void refuse(Argument argument, std::string_view problem);

/// Throws InvalidArgument: "call: name is value; pass wanted".
[[noreturn]] void refuse(Argument argument, nb::handle value, std::string_view wanted);

/// A message of the library's. It may quote a path or a record's bytes, which need not be UTF-8.
nb::object to_message(std::string_view text);

/// Anything with `__index__` but a bool.
int64_t to_int(nb::handle value, Argument argument);
double to_double(nb::handle value, Argument argument);
bool to_bool(nb::handle value, Argument argument);
std::string to_text(nb::handle value, Argument argument);
/// Anything that `os.fsencode` takes, as its bytes.
std::string to_path(nb::handle value, Argument argument);

/// Applies `convert` unless `value` is None.
template <class Convert>
auto unless_none(Convert convert, nb::handle value, Argument argument) {
  using Result = std::optional<decltype(convert(value, argument))>;
  return value.is_none() ? Result() : Result(convert(value, argument));
}

/// The items of an iterable, which stay alive whatever other threads do to it.
nb::tuple to_items(nb::handle value, Argument argument, std::string_view wanted);

/// The keys and values of a mapping, in its order.
std::vector<std::pair<nb::object, nb::object>> to_pairs(nb::handle value, Argument argument,
                                                        std::string_view wanted);

/// A list, tuple or range of integers, or a 1-D tensor of any integer type.
std::vector<int64_t> to_ints(nb::handle value, Argument argument);

/// An iterable of (start, stop), or of ranges with a step of 1.
std::vector<Range> to_ranges(nb::handle value, Argument argument);

/// Whether `value` is one number, as a tensor of shape [1] is not.
bool is_scalar(nb::handle value);

/// An index below `count`, where there are `count` of `things`.
size_t to_index(nb::handle value, Argument argument, size_t count, const char* things);

}  // namespace pagedkv::python

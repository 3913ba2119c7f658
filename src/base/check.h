// Error messages and arithmetic that cannot overflow unnoticed.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <ostream>
#include <string>
#include <string_view>

#include "pagedkv/error.h"

namespace pagedkv {

/// A reference to anything that a stream can print. Hiding its type keeps the code for each of the
/// library's hundreds of messages small, and quick to compile.
struct MessagePart {
  explicit MessagePart(const char* text)
      : value(text),
        print([](std::ostream& out, const void* at) { out << static_cast<const char*>(at); }) {}
  template <class T>
  explicit MessagePart(const T& part)
      : value(&part),
        print([](std::ostream& out, const void* at) { out << *static_cast<const T*>(at); }) {}

  const void* value;
  void (*print)(std::ostream& out, const void* value);
};

std::string join_parts(std::initializer_list<MessagePart> parts);

template <class... Parts>
std::string concat(const Parts&... parts) {
  return join_parts({MessagePart(parts)...});
}

template <class E = InvalidArgument, class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(const Parts&... parts) {
  throw E(concat(parts...));
}

/// The message is put together only on failure, but its parts are evaluated: keep them cheap.
template <class... Parts>
void require(bool condition, const Parts&... parts) {
  if (!condition) fail(parts...);
}

inline int64_t checked_mul(int64_t a, int64_t b, std::string_view what) {
  int64_t product = 0;
  require(!__builtin_mul_overflow(a, b, &product), what, " overflows 64 bits (", a, " x ", b, ")");
  return product;
}

inline int64_t checked_add(int64_t a, int64_t b, std::string_view what) {
  int64_t sum = 0;
  require(!__builtin_add_overflow(a, b, &sum), what, " overflows 64 bits (", a, " + ", b, ")");
  return sum;
}

/// For a >= 0 and b > 0.
constexpr int64_t ceil_div(int64_t a, int64_t b) { return a / b + (a % b != 0 ? 1 : 0); }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

}  // namespace pagedkv

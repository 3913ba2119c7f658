// JSON from files that anyone may have written.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <string_view>

namespace pagedkv::cli {

/// Its objects are trees. Those of `ordered_json` are lists, which take quadratic time to fill.
using InputJson = nlohmann::json;

/// Copying, comparing and printing a value all recurse, so its depth must be bounded.
inline constexpr int kMaxDepth = 1000;

/// Calls `visit` with the offset of each byte of `text` that is outside its strings, until it
/// returns false.
template <class Visit>
void visit_outside_strings(std::string_view text, const Visit& visit) {
  bool in_string = false;
  for (size_t at = 0; at < text.size(); ++at) {
    if (text[at] == '"') {
      in_string = !in_string;
    } else if (in_string) {
      if (text[at] == '\\') ++at;
    } else if (!visit(at)) {
      return;
    }
  }
}

/// The offset of the first bracket that is nested deeper than `kMaxDepth`. Call it before parsing.
inline std::optional<size_t> find_too_deep(std::string_view text) {
  int depth = 0;
  std::optional<size_t> found;
  visit_outside_strings(text, [&](size_t at) {
    if (text[at] == '[' || text[at] == '{') ++depth;
    if (text[at] == ']' || text[at] == '}') --depth;
    if (depth > kMaxDepth) found = at;
    return !found;
  });
  return found;
}

inline std::string too_deep_message() {
  return "an array or object nested deeper than the limit of " + std::to_string(kMaxDepth) +
         " levels; remove that field";
}

/// The start of some text from a file, as valid UTF-8. The parser's messages quote its input up to
/// the first bad byte, which may be in the middle of a character.
inline std::string excerpt(std::string_view text) {
  const InputJson start = text.substr(0, 160);
  return InputJson::parse(start.dump(-1, ' ', false, InputJson::error_handler_t::replace))
      .get<std::string>();
}

inline std::optional<int64_t> to_integer(const InputJson& value) {
  if (value.is_number_integer()) return value.get<int64_t>();  // An unsigned hash wraps around.
  if (!value.is_number_float()) return std::nullopt;
  // Data frames write 512 as 512.0. From 2^53 on, different ids may have become the same.
  const double number = value.get<double>();
  if (std::abs(number) >= 0x1p53 || number != std::floor(number)) return std::nullopt;
  return static_cast<int64_t>(number);
}

/// A value, in a few characters for a message.
inline std::string describe(const InputJson& value) {
  if (value.is_structured()) return std::string("an ") + value.type_name();
  return value.dump(-1, ' ', true).substr(0, 40);
}

}  // namespace pagedkv::cli

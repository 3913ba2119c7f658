// The JSON library is slow to compile. Include this only in files that parse or print JSON.
#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

namespace pagedkv::cli {

using Json = nlohmann::ordered_json;

/// Paths and records may hold any bytes. Those that are not UTF-8 become U+FFFD.
inline std::string dump(const Json& value, int indent = -1) {
  return value.dump(indent, ' ', false, Json::error_handler_t::replace);
}

/// The start of a parser's message, as valid UTF-8. The parser quotes its input up to the first bad
/// byte, which may be in the middle of a character.
inline std::string excerpt(std::string_view message) {
  return Json::parse(dump(message.substr(0, 160))).get<std::string>();
}

}  // namespace pagedkv::cli

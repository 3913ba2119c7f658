#include "terminal_text.h"

#include <rapidjson/encodings.h>
#include <rapidjson/memorystream.h>

#include <array>
#include <cstdio>

namespace pagedkv::cli {
namespace {

bool steers(unsigned c) {
  return c < 0x20 || (c >= 0x7f && c <= 0x9f) || c == 0x61c || c == 0x200e || c == 0x200f ||
         (c >= 0x2028 && c <= 0x202e) || (c >= 0x2066 && c <= 0x2069);
}

/// Puts `replace(character)` in place of each character that steers, and "?" for each bad byte.
template <class Replace>
std::string rewrite_steering(std::string_view text, const Replace& replace) {
  std::string result;
  while (!text.empty()) {
    rapidjson::MemoryStream bytes(text.data(), text.size());
    unsigned character = 0;
    const bool valid = rapidjson::UTF8<>::Decode(bytes, &character);
    const size_t length = valid ? bytes.Tell() : 1;
    if (!valid) {
      result += '?';
    } else if (steers(character)) {
      result += replace(character);
    } else {
      result += text.substr(0, length);
    }
    text.remove_prefix(length);
  }
  return result;
}

}  // namespace

std::string masked(std::string_view text) {
  return rewrite_steering(text, [](unsigned /*character*/) { return '?'; });
}

std::string escaped(std::string_view json) {
  return rewrite_steering(json, [](unsigned character) -> std::string {
    if (character == '\n') return "\n";  // It is layout: one in a string is escaped already.
    std::array<char, 16> escape{};
    std::snprintf(escape.data(), escape.size(), "\\u%04x", character);
    return escape.data();
  });
}

}  // namespace pagedkv::cli

#include "store/escape.h"

#include <charconv>

#include "store/digest.h"

namespace pagedkv {

std::string escape(std::string_view text, bool (*plain)(char)) {
  std::string escaped;
  for (const char& letter : text) {
    if (letter != '%' && plain(letter)) {
      escaped += letter;
    } else {
      escaped.append("%").append(to_hex(bytes_of(std::string_view(&letter, 1))));
    }
  }
  return escaped;
}

std::optional<std::string> unescape(std::string_view text) {
  std::string plain;
  for (size_t i = 0; i < text.size(); ++i) {
    auto byte = static_cast<unsigned char>(text[i]);
    if (byte == '%') {
      const char* digits = text.data() + i + 1;
      if (text.size() - i < 3 || std::from_chars(digits, digits + 2, byte, 16).ptr != digits + 2) {
        return std::nullopt;
      }
      i += 2;
    }
    plain += static_cast<char>(byte);
  }
  return plain;
}

}  // namespace pagedkv

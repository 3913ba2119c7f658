// Byte counts written as text. It needs no linking, so the Python module and the command share it.
#pragma once

#include <algorithm>
#include <charconv>
#include <cstdint>
#include <limits>
#include <optional>
#include <string>
#include <string_view>

namespace pagedkv {

/// For messages.
inline constexpr const char* kSizeUnits =
    "KiB, MiB, GiB and TiB are powers of 1024; kB, MB, GB and TB of 1000";

/// The bytes in one unit. Case and spaces do not count, and no unit means bytes.
inline std::optional<int64_t> parse_size_unit(std::string_view text) {
  std::string unit;
  for (const char c : text) {
    if (c != ' ') unit += c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
  }
  if (unit.empty() || unit == "b") return 1;
  const size_t prefix = std::string_view("kmgt").find(unit[0]);
  unit.erase(0, 1);
  if (prefix == std::string_view::npos || (unit != "b" && unit != "ib")) return std::nullopt;
  int64_t bytes = 1;
  for (size_t i = 0; i <= prefix; ++i) bytes *= unit == "b" ? 1000 : 1024;
  return bytes;
}

/// The bytes in text such as "4GiB", "1.5 GB" or "1e9", rounded down. Empty for other text, and
/// from 2^63 on. It works on the digits, since in floating point "2.01kB" would come to 2009.
inline std::optional<int64_t> parse_size(std::string_view text) {
  const auto take = [&](std::string_view characters, size_t most = std::string_view::npos) {
    const auto taken = text.substr(0, std::min(text.find_first_not_of(characters), most));
    text.remove_prefix(taken.size());
    return taken;
  };
  constexpr std::string_view kDigits = "0123456789";
  take(" ");
  std::string digits(take(kDigits));
  int64_t point = std::ssize(digits);  // How many digits stand before the decimal point.
  if (!take(".", 1).empty()) digits += take(kDigits);
  if (!take("eE", 1).empty()) {
    const bool negative = take("+-", 1) == "-";
    const std::string_view written = take(kDigits);
    int16_t exponent = 0;
    const auto read = std::from_chars(written.data(), written.data() + written.size(), exponent);
    if (read.ec != std::errc()) return std::nullopt;
    point += negative ? -exponent : exponent;
  }
  const std::optional<int64_t> unit = parse_size_unit(text);
  if (digits.empty() || !unit) return std::nullopt;

  const auto digit = [&](int64_t i) {
    return i >= 0 && i < std::ssize(digits) ? digits[i] - '0' : 0;
  };
  int64_t fraction_bytes = 0;
  for (int64_t i = std::ssize(digits) - 1; i >= point; --i) {
    fraction_bytes = (digit(i) * *unit + fraction_bytes) / 10;
  }
  const int64_t most_units = (std::numeric_limits<int64_t>::max() - fraction_bytes) / *unit;
  int64_t units = 0;
  for (int64_t i = 0; i < point; ++i) {
    if (units > (most_units - digit(i)) / 10) return std::nullopt;
    units = units * 10 + digit(i);
  }
  return units * *unit + fraction_bytes;
}

}  // namespace pagedkv

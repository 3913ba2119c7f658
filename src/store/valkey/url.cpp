#include "store/valkey/url.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <climits>
#include <cmath>
#include <locale>
#include <sstream>
#include <utility>

#include "base/check.h"
#include "store/escape.h"

namespace pagedkv::valkey {
namespace {

constexpr int kDefaultPort = 6379;

[[noreturn]] void refuse(const char* problem) {
  fail("ValkeyStore: the URL ", problem,
       "; pass valkey://[[user]:password@]host[:port][/database][?timeout=seconds]");
}

/// Removes the first `mark` and what follows it from `text`, and returns what follows.
std::optional<std::string_view> cut(std::string_view& text, char mark) {
  const size_t at = text.find(mark);
  if (at == std::string_view::npos) return std::nullopt;
  const std::string_view tail = text.substr(at + 1);
  text = text.substr(0, at);
  return tail;
}

std::string parse_credential(std::string_view text) {
  std::optional<std::string> plain = unescape(text);
  if (!plain) refuse("has a % without two hexadecimal digits (a % itself is written %25)");
  return std::move(*plain);
}

Address parse_address(std::string_view text) {
  std::optional<std::string_view> port;
  std::string_view punctuation = ".-_";
  if (text.starts_with('[')) {
    const auto tail = cut(text, ']');
    if (!tail || (!tail->empty() && !tail->starts_with(':'))) refuse("has a malformed IPv6 host");
    if (!tail->empty()) port = tail->substr(1);
    text.remove_prefix(1);
    punctuation = ".:%";
  } else {
    port = cut(text, ':');
  }
  const auto allowed = [&](char c) {
    return std::isalnum(static_cast<unsigned char>(c)) != 0 ||
           punctuation.find(c) != std::string_view::npos;
  };
  if (text.empty() || !std::ranges::all_of(text, allowed)) refuse("has no valid host");
  const std::optional<int> number = port ? parse_number(*port, 1, 65535) : kDefaultPort;
  if (!number) refuse("has a port that is not a number from 1 to 65535");
  return {std::string(text), *number};
}

std::chrono::milliseconds parse_timeout(std::string_view query) {
  const auto value = cut(query, '=');
  if (query != "timeout" || !value) refuse("has an option other than timeout");
  std::istringstream stream{std::string(*value)};
  stream.imbue(std::locale::classic());
  double seconds = 0;
  if (!(stream >> seconds) || !stream.eof() || seconds < 0.001 || seconds > 3600) {
    refuse("has a timeout that is not a number from 0.001 to 3600");
  }
  return std::chrono::milliseconds(std::llround(seconds * 1000));
}

}  // namespace

std::string Address::text() const {
  return (host.find(':') == std::string_view::npos ? host : "[" + host + "]") + ":" +
         std::to_string(port);
}

std::optional<int> parse_number(std::string_view text, int least, int most) {
  int number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  const bool whole = error == std::errc() && end == text.data() + text.size();
  return whole && least <= number && number <= most ? std::optional(number) : std::nullopt;
}

Url parse_url(std::string_view text) {
  if (text.starts_with("valkeys://") || text.starts_with("rediss://")) {
    refuse("asks for TLS, which needs a local proxy");
  }
  if (!text.starts_with("valkey://") && !text.starts_with("redis://")) {
    refuse("starts with neither valkey:// nor redis://");
  }
  text.remove_prefix(text.find("://") + 3);

  Url url;
  // The last @, so that no part of a password with unescaped marks is taken for the host.
  if (const size_t at = text.rfind('@'); at != std::string_view::npos) {
    std::string_view credentials = text.substr(0, at);
    text.remove_prefix(at + 1);
    const auto password = cut(credentials, ':');
    url.password = parse_credential(password.value_or(credentials));
    if (password) url.user = parse_credential(credentials);
  }
  if (const auto query = cut(text, '?')) url.timeout = parse_timeout(*query);
  if (const auto database = cut(text, '/'); database && !database->empty()) {
    const std::optional<int> number = parse_number(*database, 0, INT_MAX);
    if (!number) refuse("has a database that is not a number");
    url.database = *number;
  }
  url.address = parse_address(text);
  return url;
}

}  // namespace pagedkv::valkey

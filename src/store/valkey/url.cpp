#include "store/valkey/url.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <climits>
#include <cmath>
#include <locale>
#include <sstream>
#include <utility>

#include "base/check.h"
#include "platform/socket.h"
#include "store/escape.h"

namespace pagedkv::valkey {
namespace {

constexpr int kDefaultPort = 6379;
constexpr int kLongestTimeout = 3600;
constexpr int kLongestTtl = 1'000'000'000;

// All but prefix and ttl are named as in valkey-py.
constexpr auto kOptions = std::to_array<std::string_view>(
    {"db", "password", "prefix", "socket_connect_timeout", "socket_timeout", "ssl_ca_certs",
     "ssl_ca_path", "ssl_cert_reqs", "ssl_certfile", "ssl_check_hostname", "ssl_keyfile",
     "ssl_password", "timeout", "ttl", "username"});

[[noreturn]] void refuse(std::string_view problem,
                         std::string_view remedy =
                             "pass valkey://[[user]:password@]host[:port][/database][?options], "
                             "the same with valkeys:// for TLS, or unix:///path[?options]") {
  fail("ValkeyStore: the URL ", problem, "; ", remedy);
}

/// Removes the first `mark` and what follows it from `text`, and returns what follows.
std::optional<std::string_view> cut(std::string_view& text, char mark) {
  const size_t at = text.find(mark);
  if (at == std::string_view::npos) return std::nullopt;
  const std::string_view tail = text.substr(at + 1);
  text = text.substr(0, at);
  return tail;
}

/// Calls `action` with each part of `text` between marks.
template <class Action>
void for_each_part(std::string_view text, char mark, const Action& action) {
  for (std::optional<std::string_view> rest = text; rest;) {
    std::string_view part = *rest;
    rest = cut(part, mark);
    action(part);
  }
}

std::string decode(std::string_view text) {
  std::optional<std::string> plain = unescape(text);
  if (!plain) refuse("has a % without two hexadecimal digits", "write a % itself as %25");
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

Address parse_socket_path(std::string_view text) {
  std::string path = decode(text);
  if (!path.starts_with('/') || path.size() == 1 || path.find('\0') != std::string::npos) {
    refuse("has no absolute path of a socket", "pass unix://[[user]:password@]/path[?options]");
  }
  if (path.size() > longest_socket_path()) {
    refuse(concat("has a socket's path of ", path.size(), " bytes"),
           concat("the system takes ", longest_socket_path(), " at most"));
  }
  return {std::move(path), 0};
}

int parse_database(std::string_view text) {
  const std::optional<int> number = parse_number(text, 0, INT_MAX);
  if (!number) refuse("has a database that is not a number");
  return *number;
}

std::chrono::milliseconds parse_seconds(std::string_view name, const std::string& value, int most) {
  std::istringstream stream(value);
  stream.imbue(std::locale::classic());
  double seconds = 0;
  if (!(stream >> seconds) || !stream.eof() || seconds < 0.001 || seconds > most) {
    refuse(concat("has a ", name, " that is not a number from 0.001 to ", most), "pass seconds");
  }
  return std::chrono::milliseconds(std::llround(seconds * 1000));
}

void set_tls_option(TlsOptions& tls, std::string_view name, const std::string& value) {
  if (name == "ssl_password") {
    tls.key_password = value;
  } else if (name == "ssl_cert_reqs" || name == "ssl_check_hostname") {
    if (value == "required" || value == "true" || value == "True" || value == "1") return;
    refuse(concat("turns a check off with ", name),
           "the server is always verified, so name its CA in ssl_ca_certs");
  } else if (value.empty() || value.find('\0') != std::string::npos) {
    refuse(concat("has an ", name, " that is empty or holds a null character"), "pass a path");
  }
  if (name == "ssl_ca_certs") tls.ca_file = value;
  if (name == "ssl_ca_path") tls.ca_folder = value;
  if (name == "ssl_certfile") tls.certificate = value;
  if (name == "ssl_keyfile") tls.key = value;
}

void set_option(Url& url, std::string_view name, const std::string& value) {
  if (name == "db") url.database = parse_database(value);
  if (name == "username") url.user = value;
  if (name == "password") url.password = value;
  if (name == "prefix") url.prefix = value;
  if (name == "ttl") url.ttl = parse_seconds(name, value, kLongestTtl);
  if (name == "timeout" || name == "socket_timeout") {
    url.timeout = parse_seconds(name, value, kLongestTimeout);
  }
  if (name == "socket_connect_timeout") {
    url.connect_timeout = parse_seconds(name, value, kLongestTimeout);
  }
  if (!name.starts_with("ssl_")) return;
  if (!url.tls) refuse(concat("has the option ", name, " but no TLS"), "start it with valkeys://");
  set_tls_option(*url.tls, name, value);
}

[[noreturn]] void refuse_option(std::string_view name, std::string_view previous) {
  // What follows a password may be the rest of it.
  if (previous.ends_with("password")) {
    refuse(concat("has an unknown option after ", previous), "write & in a password as %26");
  }
  std::string known;
  for (const std::string_view option : kOptions) known.append(known.empty() ? "" : ", ") += option;
  const auto in_name = [](char c) { return c == '_' || std::isalnum(c & 0xff) != 0; };
  name = {name.begin(), std::ranges::find_if_not(name, in_name)};
  refuse(concat("has the unknown option '", name, "'"), "the options are " + known);
}

void parse_query(Url& url, std::string_view query) {
  std::vector<std::string_view> seen;
  for_each_part(query, '&', [&](std::string_view name) {
    if (name.empty()) return;
    const auto value = cut(name, '=');
    if (std::ranges::count(kOptions, name) == 0)
      refuse_option(name, seen.empty() ? "" : seen.back());
    if (!value) refuse(concat("has the option ", name, " without a value"), "pass name=value");
    if (std::ranges::count(seen, name) > 0) refuse(concat("has ", name, " twice"), "pass it once");
    seen.push_back(name);
    std::string spaced(*value);
    std::ranges::replace(spaced, '+', ' ');
    set_option(url, name, decode(spaced));
  });
  if (url.tls && url.tls->certificate.empty() && !url.tls->key.empty()) {
    refuse("has ssl_keyfile without ssl_certfile", "pass both");
  }
}

/// Removes what comes before the host or the socket's path from `text`, and returns it.
std::optional<std::string_view> take_credentials(std::string_view& text, bool is_unix) {
  if (is_unix && text.starts_with('/')) return std::nullopt;
  // The last @, so that no part of a password with unescaped marks is taken for the host.
  const size_t at = text.rfind(is_unix ? "@/" : "@");
  if (at == std::string_view::npos) return std::nullopt;
  const std::string_view credentials = text.substr(0, at);
  for (const std::string_view option : kOptions) {
    if (credentials.find(concat("?", option, "=")) == std::string_view::npos) continue;
    refuse("has an @ in an option", "write it as %40");
  }
  text.remove_prefix(at + 1);
  return credentials;
}

}  // namespace

std::string Address::text() const {
  if (is_unix()) return escape(host);
  return (host.find(':') == std::string_view::npos ? host : "[" + host + "]") + ":" +
         std::to_string(port);
}

std::string Url::text() const {
  if (seeds.front().is_unix()) return "unix://" + seeds.front().text();
  std::string hosts;
  for (const Address& seed : seeds) hosts.append(hosts.empty() ? "" : ",") += seed.text();
  return (tls ? "valkeys://" : "valkey://") + hosts + "/" + std::to_string(database);
}

std::optional<int> parse_number(std::string_view text, int least, int most) {
  int number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  const bool whole = error == std::errc() && end == text.data() + text.size();
  return whole && least <= number && number <= most ? std::optional(number) : std::nullopt;
}

Url parse_url(std::string_view text) {
  Url url;
  const bool is_unix = text.starts_with("unix:");
  if (text.starts_with("valkeys://") || text.starts_with("rediss://")) {
    url.tls = TlsOptions();
  } else if (!is_unix && !text.starts_with("valkey://") && !text.starts_with("redis://")) {
    refuse("starts with neither valkey://, valkeys://, redis://, rediss:// nor unix://");
  }
  text.remove_prefix(text.find(':') + 1);
  if (text.starts_with("//")) text.remove_prefix(2);

  std::optional<std::string_view> user = take_credentials(text, is_unix);
  const auto password = user ? cut(*user, ':') : std::nullopt;
  if (password) url.password = decode(*password);
  if (user) url.user = decode(*user);

  const auto query = cut(text, '?');
  if (is_unix) {
    url.seeds.push_back(parse_socket_path(text));
  } else {
    const auto database = cut(text, '/');
    if (database && !database->empty()) url.database = parse_database(*database);
    for_each_part(text, ',', [&](auto host) { url.seeds.push_back(parse_address(host)); });
  }
  const std::string before_query = url.user;
  if (query) parse_query(url, *query);
  // One word before the @ is the password, unless an option gives that.
  if (user && !password && url.password.empty()) {
    url.password = before_query;
    if (url.user == before_query) url.user.clear();
  }
  return url;
}

}  // namespace pagedkv::valkey

#pragma once

#include <chrono>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "platform/tls.h"

namespace pagedkv::valkey {

struct Address {
  std::string host;  // Or the path of a Unix socket.
  int port = 0;      // 0 for a Unix socket.

  bool operator==(const Address&) const = default;
  bool is_unix() const { return port == 0; }
  std::string text() const;
};

struct Url {
  std::vector<Address> seeds;  // At least one.
  std::string user;
  std::string password;
  int database = 0;
  std::chrono::milliseconds timeout{2000};
  std::optional<std::chrono::milliseconds> connect_timeout;
  std::optional<TlsOptions> tls;
  std::string prefix;
  std::optional<std::chrono::milliseconds> ttl;

  /// Without the user, the password and the options.
  std::string text() const;
};

/// Errors: InvalidArgument, which quotes nothing but an option's name: any other part of a
/// malformed URL may be the password.
Url parse_url(std::string_view text);

/// Decimal digits and nothing else, from `least` to `most`.
std::optional<int> parse_number(std::string_view text, int least, int most);

}  // namespace pagedkv::valkey

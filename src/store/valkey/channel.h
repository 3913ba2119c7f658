#pragma once

#include <hiredis/hiredis.h>

#include <chrono>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "pagedkv/error.h"
#include "platform/tls.h"
#include "store/valkey/url.h"

namespace pagedkv::valkey {

/// A server, and how to reach it.
struct Peer {
  Address address;
  TlsContext* tls = nullptr;       // Null for no TLS.
  std::vector<std::string> names;  // Its certificate must be for one of these.
};

/// The bytes to and from one server, through TLS if it has that. hiredis connects, but this class
/// moves the bytes, since hiredis's writes can raise SIGPIPE and have no overall deadline.
///
/// The server may keep us waiting for `timeout` in all. Each byte moved gives it back a
/// microsecond, so a large transfer never times out at 1 MB/s or more, but a trickle does.
/// Errors: IoError, which does not name the server. Its code is ETIMEDOUT for a slow server, and
///         ECONNRESET if the connection was closed.
class Channel {
 public:
  static constexpr size_t kChunk = 256 << 10;

  Channel(const Peer& peer, const Url& url);

  /// Gives the server the whole timeout again.
  void restart_clock() { patience_ = timeout_; }
  /// Waits until bytes have come or, if some are still to go, until the socket takes more.
  void wait(bool more_to_send);

  /// Takes what it can of `bytes` without waiting, and returns how many. Call it after every
  /// `wait`, even with none.
  size_t send(std::string_view bytes);
  /// Adds what has come to `reader`, without waiting.
  void receive(redisReader& reader);

 private:
  using Clock = std::chrono::steady_clock;

  void connect(const Address& address, std::chrono::milliseconds timeout);
  void shake_hands();
  size_t send_raw(std::string_view bytes);
  std::string_view receive_raw();
  void credit(size_t bytes);

  std::chrono::milliseconds timeout_;
  Clock::duration patience_;
  std::unique_ptr<redisContext, void (*)(redisContext*)> context_{nullptr, redisFree};
  std::vector<char> incoming_;
  bool has_received_ = false;
  bool send_failed_ = false;
  std::optional<TlsSession> tls_;
  std::string encrypted_;                    // What TLS has made and the socket has not yet taken.
  std::optional<IoError> after_last_bytes_;  // TLS has ended, with answers still to be handed on.
};

}  // namespace pagedkv::valkey

#pragma once

#include <chrono>
#include <memory>
#include <mutex>
#include <optional>
#include <string_view>
#include <vector>

#include "pagedkv/error.h"
#include "store/valkey/connection.h"

namespace pagedkv::valkey {

/// One server. Each call has a connection to itself, so a lookup never waits behind a write.
/// Threads: any calls may overlap.
class Node {
 public:
  using Clock = std::chrono::steady_clock;

  /// `url` and `tls`, which may be null, must outlive it.
  Node(const Address& address, const Url& url, TlsContext* tls)
      : url_(url), peer_{address, tls, {address.host}} {}

  const Address& address() const { return peer_.address; }
  /// An error that names this server.
  IoError error(std::string_view problem, int code = 0) const;

  /// Also accepts a certificate for `name`.
  void add_name(std::string_view name);

  /// As Connection::exchange, for commands that can safely be repeated. After a failure, calls
  /// fail at once for four times as long as that one took, so a dead server costs little time.
  /// The code EMSGSIZE is no such failure: the server hung up on a large value.
  void exchange(std::span<const Command> commands, const OnReply& on_reply);

  /// When the last exchange failed. If it did not, the earliest time there is.
  Clock::time_point failed_at() const;

  /// Closes the connections that are not in use.
  void disconnect();

 private:
  struct Idle {
    std::unique_ptr<Connection> connection;
    Clock::time_point since;
  };

  /// Its connection is null if none is idle. Throws the last failure until the backoff has ended.
  Idle take_idle();
  std::unique_ptr<Connection> connect() const;
  /// Starts the backoff, and returns the error to throw.
  IoError note_failure(const IoError& cause, Clock::time_point start);

  const Url& url_;
  mutable std::mutex mutex_;
  Peer peer_;  // Only its names change.
  std::vector<Idle> idle_;
  std::optional<IoError> failure_;
  Clock::time_point failed_at_;
  Clock::time_point backoff_until_;
};

}  // namespace pagedkv::valkey

#pragma once

#include <chrono>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "pagedkv/error.h"
#include "store/valkey/connection.h"

namespace pagedkv::valkey {

/// One server. Each call has a connection to itself, so a lookup never waits behind a write.
/// Threads: any calls may overlap.
class Node {
 public:
  /// `url` must outlive it.
  Node(Address address, const Url& url) : address_(std::move(address)), url_(url) {}

  const Address& address() const { return address_; }

  /// As Connection::exchange, for commands that can safely be repeated. After a failure, calls
  /// fail at once for four times as long as that one took, so a dead server costs little time.
  void exchange(std::span<const Command> commands, const OnReply& on_reply);

  /// Closes the connections that are not in use.
  void disconnect();

 private:
  using Clock = std::chrono::steady_clock;

  /// Returns null if no connection is idle. Throws the last failure until the backoff has ended.
  std::unique_ptr<Connection> take_idle();

  const Address address_;
  const Url& url_;
  std::mutex mutex_;
  std::vector<std::unique_ptr<Connection>> idle_;
  std::optional<IoError> failure_;
  Clock::time_point backoff_until_;
};

}  // namespace pagedkv::valkey

#pragma once

#include <hiredis/hiredis.h>

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "store/valkey/url.h"

namespace pagedkv::valkey {

using Command = std::vector<std::string_view>;
using OnReply = std::function<void(size_t index, const redisReply& reply)>;

inline std::string_view text_of(const redisReply& reply) {
  return reply.str == nullptr ? std::string_view() : std::string_view(reply.str, reply.len);
}

/// One connection, for one thread at a time. hiredis connects, formats commands and parses
/// replies. This class moves the bytes, since hiredis's writes can raise SIGPIPE and have no
/// overall deadline. Errors: IoError, with ETIMEDOUT for a slow server. Discard the connection
/// after any exception.
class Connection {
 public:
  /// Connects to `address`, logs in and selects the database as `url` says.
  Connection(Address address, const Url& url);

  /// Sends the commands as a pipeline and hands over their replies in order.
  void exchange(std::span<const Command> commands, const OnReply& on_reply);

 private:
  [[noreturn]] void throw_io_error(std::string_view problem, int code) const;
  /// Each returns the bytes moved, without waiting.
  size_t send(std::string_view bytes) const;
  size_t receive();

  Address address_;
  std::chrono::milliseconds timeout_;
  std::unique_ptr<redisContext, void (*)(redisContext*)> context_;
  std::vector<char> incoming_;
};

}  // namespace pagedkv::valkey

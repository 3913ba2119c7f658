#pragma once

#include <hiredis/hiredis.h>

#include <functional>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "store/valkey/channel.h"

namespace pagedkv::valkey {

using Command = std::vector<std::string_view>;
using OnReply = std::function<void(size_t index, const redisReply& reply)>;

inline std::string_view text_of(const redisReply& reply) {
  return reply.str == nullptr ? std::string_view() : std::string_view(reply.str, reply.len);
}

/// One connection, for one thread at a time. hiredis formats commands and parses replies.
/// Errors: IoError, as for a Channel. Discard the connection after any exception.
class Connection {
 public:
  /// Connects, logs in and selects the database as `url` says.
  Connection(const Peer& peer, const Url& url);

  /// Sends the commands as a pipeline and hands over their replies in order.
  void exchange(std::span<const Command> commands, const OnReply& on_reply);

 private:
  Channel channel_;
  std::unique_ptr<redisReader, void (*)(redisReader*)> reader_;
};

}  // namespace pagedkv::valkey

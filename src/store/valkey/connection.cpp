#include "store/valkey/connection.h"

#include <algorithm>
#include <cerrno>
#include <new>
#include <string>

#include "base/check.h"

namespace pagedkv::valkey {
namespace {

// The most commands that may await their replies, which the server has to keep in memory.
constexpr size_t kMaxPending = 64;
constexpr long long kLongestArray = 1 << 16;

void append_command(std::string& outgoing, const Command& command) {
  std::vector<const char*> words;
  std::vector<size_t> sizes;
  for (const std::string_view word : command) {
    words.push_back(word.empty() ? "" : word.data());
    sizes.push_back(word.size());
  }
  char* bytes = nullptr;
  const auto size =
      redisFormatCommandArgv(&bytes, static_cast<int>(words.size()), words.data(), sizes.data());
  if (size < 0) throw std::bad_alloc();
  const std::unique_ptr<char, void (*)(char*)> owner(bytes, redisFreeCommand);
  outgoing.append(bytes, size);
}

}  // namespace

Connection::Connection(const Peer& peer, const Url& url)
    : channel_(peer, url), reader_(redisReaderCreate(), redisReaderFree) {
  if (!reader_) throw std::bad_alloc();
  reader_->maxelements = kLongestArray;

  if (!url.user.empty() || !url.password.empty()) {
    Command login{"AUTH", url.password};
    if (!url.user.empty()) login.insert(login.begin() + 1, url.user);
    exchange({&login, 1}, [&](size_t, const redisReply& reply) {
      if (reply.type != REDIS_REPLY_ERROR) return;
      // The server's own words may repeat the password.
      const bool full = text_of(reply).starts_with("ERR max number of clients");
      throw IoError(full ? "it has too many clients" : "it refused the user or the password",
                    EACCES);
    });
  }
  if (url.database != 0) {
    const std::string number = std::to_string(url.database);
    const Command select{"SELECT", number};
    exchange({&select, 1}, [&](size_t, const redisReply& reply) {
      if (reply.type != REDIS_REPLY_ERROR) return;
      throw IoError(concat("it refused database ", number, ": ", text_of(reply)), EINVAL);
    });
  }
}

void Connection::exchange(std::span<const Command> commands, const OnReply& on_reply) {
  channel_.restart_clock();
  std::string outgoing;
  size_t sent = 0;  // Bytes of `outgoing`.
  size_t asked = 0;
  size_t answered = 0;
  while (answered < commands.size()) {
    if (sent == outgoing.size()) {
      outgoing.clear();
      sent = 0;
      const size_t most = std::min(commands.size(), answered + kMaxPending);
      while (asked < most && outgoing.size() < Channel::kChunk) {
        append_command(outgoing, commands[asked++]);
      }
    }
    channel_.wait(sent < outgoing.size());
    channel_.receive(*reader_);
    while (answered < asked) {
      void* parsed = nullptr;
      if (redisReaderGetReply(reader_.get(), &parsed) != REDIS_OK) {
        throw IoError("its answer is not in Valkey's protocol", EPROTO);
      }
      if (parsed == nullptr) break;
      const std::unique_ptr<void, void (*)(void*)> owner(parsed, freeReplyObject);
      on_reply(answered++, *static_cast<const redisReply*>(parsed));
    }
    sent += channel_.send(std::string_view(outgoing).substr(sent));
  }
  // With bytes left over, the next exchange would start in the middle of a command or a reply.
  if (sent < outgoing.size() || reader_->pos < reader_->len) {
    throw IoError("it answered out of turn", EPROTO);
  }
}

}  // namespace pagedkv::valkey

#include "store/valkey/connection.h"

#include <algorithm>
#include <cerrno>
#include <new>
#include <system_error>
#include <utility>

#include "base/check.h"
#include "platform/socket.h"

namespace pagedkv::valkey {
namespace {

using Clock = std::chrono::steady_clock;
using std::chrono::milliseconds;

constexpr size_t kChunk = 256 << 10;
// The most commands that may await their replies, which the server has to keep in memory.
constexpr size_t kMaxPending = 64;
constexpr long long kLongestArray = 1 << 16;

/// The time that a server may still keep us waiting. Each byte moved adds a microsecond, up to the
/// full timeout. So a large transfer never times out at 1 MB/s or more, but a trickle does.
class WaitBudget {
 public:
  explicit WaitBudget(milliseconds timeout) : full_(timeout), left_(timeout) {}

  void credit(size_t bytes) { left_ = std::min(full_, left_ + std::chrono::microseconds(bytes)); }

  /// Waits as `wait_for_socket` does. Returns false if the budget runs out first.
  bool wait(int socket, bool or_written) {
    while (left_.count() > 0) {
      const auto start = Clock::now();
      const bool ready =
          wait_for_socket(socket, or_written, std::chrono::ceil<milliseconds>(left_));
      left_ -= Clock::now() - start;
      if (ready) return true;
    }
    return false;
  }

 private:
  Clock::duration full_;
  Clock::duration left_;
};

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

Connection::Connection(Address address, const Url& url)
    : address_(std::move(address)), timeout_(url.timeout), context_(nullptr, redisFree) {
  timeval limit{};
  limit.tv_sec = timeout_.count() / 1000;
  limit.tv_usec = static_cast<int>(timeout_.count() % 1000 * 1000);
  context_.reset(redisConnectWithTimeout(address_.host.c_str(), address_.port, limit));
  if (!context_) throw std::bad_alloc();
  if (context_->err != 0)
    throw_io_error(context_->errstr, context_->err == REDIS_ERR_IO ? errno : 0);
  close_on_exec(context_->fd);
  context_->reader->maxelements = kLongestArray;
  incoming_.resize(kChunk);

  if (!url.user.empty() || !url.password.empty()) {
    Command login{"AUTH", url.password};
    if (!url.user.empty()) login.insert(login.begin() + 1, url.user);
    exchange({&login, 1}, [&](size_t, const redisReply& reply) {
      if (reply.type != REDIS_REPLY_ERROR) return;
      // The server's own words may repeat the password.
      const bool full = text_of(reply).starts_with("ERR max number of clients");
      throw_io_error(full ? "it has too many clients" : "it refused the user or the password",
                     EACCES);
    });
  }
  if (url.database != 0) {
    const std::string number = std::to_string(url.database);
    const Command select{"SELECT", number};
    exchange({&select, 1}, [&](size_t, const redisReply& reply) {
      if (reply.type != REDIS_REPLY_ERROR) return;
      throw_io_error(concat("it refused database ", number, ": ", text_of(reply)), EINVAL);
    });
  }
}

void Connection::throw_io_error(std::string_view problem, int code) const {
  throw IoError(concat("Valkey at ", address_.text(), ": ", problem), code);
}

size_t Connection::send(std::string_view bytes) const {
  if (bytes.empty()) return 0;
  const auto [count, error] = send_some(context_->fd, bytes);
  if (error != 0) throw_io_error(std::generic_category().message(error), error);
  return count;
}

size_t Connection::receive() {
  const auto [count, error] = receive_some(context_->fd, incoming_);
  if (error != 0) throw_io_error("the connection was closed", error);
  if (count == 0) return 0;
  if (redisReaderFeed(context_->reader, incoming_.data(), count) != REDIS_OK) {
    throw std::bad_alloc();
  }
  return count;
}

void Connection::exchange(std::span<const Command> commands, const OnReply& on_reply) {
  WaitBudget budget(timeout_);
  std::string outgoing;
  size_t sent = 0;  // Bytes of `outgoing`.
  size_t asked = 0;
  size_t answered = 0;
  while (answered < commands.size()) {
    if (sent == outgoing.size()) {
      outgoing.clear();
      sent = 0;
      const size_t most = std::min(commands.size(), answered + kMaxPending);
      while (asked < most && outgoing.size() < kChunk) append_command(outgoing, commands[asked++]);
    }
    if (!budget.wait(context_->fd, sent < outgoing.size())) {
      throw_io_error(concat("no answer within ", timeout_.count(), " ms"), ETIMEDOUT);
    }
    budget.credit(receive());
    while (answered < asked) {
      void* parsed = nullptr;
      if (redisReaderGetReply(context_->reader, &parsed) != REDIS_OK) {
        throw_io_error("its answer is not in Valkey's protocol", EPROTO);
      }
      if (parsed == nullptr) break;
      const std::unique_ptr<void, void (*)(void*)> owner(parsed, freeReplyObject);
      on_reply(answered++, *static_cast<const redisReply*>(parsed));
    }
    const size_t count = send(std::string_view(outgoing).substr(sent));
    sent += count;
    budget.credit(count);
  }
  // With bytes left over, the next exchange would start in the middle of a command or a reply.
  if (sent < outgoing.size() || context_->reader->pos < context_->reader->len) {
    throw_io_error("it answered out of turn", EPROTO);
  }
}

}  // namespace pagedkv::valkey

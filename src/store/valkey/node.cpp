#include "store/valkey/node.h"

#include <algorithm>
#include <cerrno>
#include <utility>

#include "base/check.h"

namespace pagedkv::valkey {
namespace {

constexpr size_t kIdleConnections = 8;
constexpr int kBackoffFactor = 4;
// No server refuses a smaller value for its size: its limits cannot be set below 1 MiB.
constexpr size_t kLargeValue = 1'000'000;

size_t largest_word(std::span<const Command> commands) {
  size_t largest = 0;
  for (const Command& command : commands) {
    for (const std::string_view word : command) largest = std::max(largest, word.size());
  }
  return largest;
}

}  // namespace

IoError Node::error(std::string_view problem, int code) const {
  return IoError(concat("Valkey at ", address().text(), ": ", problem), code);
}

void Node::add_name(std::string_view name) {
  const std::scoped_lock lock(mutex_);
  if (name.empty() || std::ranges::count(peer_.names, name) > 0) return;
  peer_.names.emplace_back(name);
}

Node::Clock::time_point Node::failed_at() const {
  const std::scoped_lock lock(mutex_);
  return failure_ ? failed_at_ : Clock::time_point::min();
}

void Node::disconnect() {
  const std::scoped_lock lock(mutex_);
  idle_.clear();
}

Node::Idle Node::take_idle() {
  const std::scoped_lock lock(mutex_);
  if (failure_ && Clock::now() < backoff_until_) throw IoError(*failure_);
  if (idle_.empty()) return {};
  Idle idle = std::move(idle_.back());
  idle_.pop_back();
  return idle;
}

std::unique_ptr<Connection> Node::connect() const {
  std::unique_lock lock(mutex_);
  const Peer peer = peer_;
  lock.unlock();
  return std::make_unique<Connection>(peer, url_);
}

IoError Node::note_failure(const IoError& cause, Clock::time_point start) {
  const std::scoped_lock lock(mutex_);
  const auto now = Clock::now();
  const auto longest = url_.timeout + url_.connect_timeout.value_or(url_.timeout);
  failed_at_ = now;
  backoff_until_ = now + kBackoffFactor * std::min<Clock::duration>(now - start, longest);
  return failure_.emplace(error(cause.what(), cause.code()));
}

void Node::exchange(std::span<const Command> commands, const OnReply& on_reply) {
  Idle idle = take_idle();
  std::unique_ptr<Connection> connection = std::move(idle.connection);
  const auto start = Clock::now();
  size_t answered = 0;
  const OnReply note_answer = [&](size_t index, const redisReply& reply) {
    if (reply.type == REDIS_REPLY_ERROR &&
        text_of(reply).starts_with("ERR Protocol error: invalid bulk length")) {
      throw IoError(concat("a value of ", largest_word(commands.subspan(index, 1)),
                           " bytes is above its proto-max-bulk-len; raise that setting"),
                    EMSGSIZE);
    }
    ++answered;
    on_reply(index, reply);
  };
  for (bool reused = connection != nullptr;; reused = false) {
    try {
      if (!reused) connection = connect();
      connection->exchange(commands, note_answer);
      break;
    } catch (const IoError& cause) {
      const bool hung_up = connection != nullptr && cause.code() == ECONNRESET;
      connection.reset();
      if (cause.code() == EMSGSIZE) throw error(cause.what(), EMSGSIZE);
      disconnect();
      // The server may have closed an idle connection, or been restarted since. One that has been
      // idle for long may also have been dropped on the way, which shows only as silence.
      const bool may_be_stale = cause.code() != ETIMEDOUT || start - idle.since > url_.timeout;
      if (reused && answered == 0 && may_be_stale) continue;
      const size_t size = largest_word(commands.subspan(answered));
      if (!hung_up || size < kLargeValue) throw note_failure(cause, start);
      throw error(concat(cause.what(), " at a value of ", size, " bytes, which may be above its ",
                         "client-query-buffer-limit or proto-max-bulk-len"),
                  EMSGSIZE);
    }
  }
  const std::scoped_lock lock(mutex_);
  failure_.reset();
  if (idle_.size() < kIdleConnections) idle_.push_back({std::move(connection), Clock::now()});
}

}  // namespace pagedkv::valkey

#include "store/valkey/node.h"

#include <algorithm>
#include <cerrno>

namespace pagedkv::valkey {
namespace {

constexpr size_t kIdleConnections = 8;
constexpr int kBackoffFactor = 4;

}  // namespace

std::unique_ptr<Connection> Node::take_idle() {
  const std::scoped_lock lock(mutex_);
  if (failure_ && Clock::now() < backoff_until_) throw IoError(*failure_);
  if (idle_.empty()) return nullptr;
  std::unique_ptr<Connection> connection = std::move(idle_.back());
  idle_.pop_back();
  return connection;
}

void Node::disconnect() {
  const std::scoped_lock lock(mutex_);
  idle_.clear();
}

void Node::exchange(std::span<const Command> commands, const OnReply& on_reply) {
  std::unique_ptr<Connection> connection = take_idle();
  const auto start = Clock::now();
  bool answered = false;
  const OnReply note_answer = [&](size_t index, const redisReply& reply) {
    answered = true;
    on_reply(index, reply);
  };
  while (true) {
    const bool reused = connection != nullptr;
    try {
      if (!reused) connection = std::make_unique<Connection>(address_, url_);
      connection->exchange(commands, note_answer);
      break;
    } catch (const IoError& error) {
      connection.reset();
      const std::scoped_lock lock(mutex_);
      idle_.clear();
      // The server may have closed an idle connection, or been restarted since.
      if (reused && !answered && error.code() != ETIMEDOUT) continue;
      const auto now = Clock::now();
      failure_ = error;
      backoff_until_ = now + kBackoffFactor * std::min<Clock::duration>(now - start, url_.timeout);
      throw;
    }
  }
  const std::scoped_lock lock(mutex_);
  if (idle_.size() < kIdleConnections) idle_.push_back(std::move(connection));
}

}  // namespace pagedkv::valkey

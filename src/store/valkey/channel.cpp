#include "store/valkey/channel.h"

#include <algorithm>
#include <cerrno>
#include <new>

#include "base/check.h"
#include "base/interrupt.h"
#include "platform/socket.h"

namespace pagedkv::valkey {

Channel::Channel(const Peer& peer, const Url& url) : timeout_(url.timeout), patience_(timeout_) {
  connect(peer.address, url.connect_timeout.value_or(timeout_));
  incoming_.resize(kChunk);
  if (peer.tls == nullptr) return;
  tls_.emplace(*peer.tls, peer.names);
  shake_hands();
}

void Channel::connect(const Address& address, std::chrono::milliseconds timeout) {
  timeval limit{};
  limit.tv_sec = timeout.count() / 1000;
  limit.tv_usec = static_cast<int>(timeout.count() % 1000 * 1000);
  const char* host = address.host.c_str();
  context_.reset(address.is_unix() ? redisConnectUnixWithTimeout(host, limit)
                                   : redisConnectWithTimeout(host, address.port, limit));
  if (!context_) throw std::bad_alloc();
  if (context_->err != 0) {
    const int code = context_->err == REDIS_ERR_IO ? errno : 0;
    throw IoError(context_->errstr, code);
  }
  close_on_exec(context_->fd);
  // Firewalls and load balancers drop a connection that stays silent, and tell neither end.
  if (!address.is_unix()) redisEnableKeepAlive(context_.get());
}

void Channel::shake_hands() {
  try {
    while (!tls_->handshake()) {
      send({});
      wait(false);
      tls_->feed(receive_raw());
    }
  } catch (const IoError& error) {
    if (error.code() == EPROTO) throw;
    throw IoError(concat(error.what(), " in the TLS handshake; is this its TLS port?"),
                  error.code());
  }
  send({});
}

void Channel::credit(size_t bytes) {
  patience_ = std::min<Clock::duration>(timeout_, patience_ + std::chrono::microseconds(bytes));
}

void Channel::wait(bool more_to_send) {
  if (after_last_bytes_) throw IoError(*after_last_bytes_);
  while (patience_.count() > 0) {
    check_interrupt();
    const auto start = Clock::now();
    const auto slice =
        std::min(std::chrono::ceil<std::chrono::milliseconds>(patience_), kInterruptPeriod);
    const bool ready = wait_for_socket(context_->fd, more_to_send || !encrypted_.empty(), slice);
    patience_ -= Clock::now() - start;
    if (ready) return;
  }
  throw IoError(concat("no answer within ", timeout_.count(), " ms"), ETIMEDOUT);
}

// A server that hangs up has often said why, so the error waits until that has been read.
size_t Channel::send_raw(std::string_view bytes) {
  if (bytes.empty() || send_failed_) return 0;
  const auto [count, error] = send_some(context_->fd, bytes);
  send_failed_ = error != 0;
  credit(count);
  return count;
}

std::string_view Channel::receive_raw() {
  const auto [count, error] = receive_some(context_->fd, incoming_);
  if (error != 0 || (count == 0 && send_failed_)) {
    const char* hint = has_received_ || tls_ ? "" : " unanswered; for a TLS port use valkeys://";
    throw IoError(concat("the connection was closed", hint), ECONNRESET);
  }
  has_received_ |= count > 0;
  credit(count);
  return {incoming_.data(), count};
}

size_t Channel::send(std::string_view bytes) {
  if (!tls_) return send_raw(bytes);
  if (after_last_bytes_) return 0;
  bytes = bytes.substr(0, encrypted_.empty() ? kChunk : 0);
  tls_->write(bytes);
  tls_->drain(encrypted_);
  encrypted_.erase(0, send_raw(encrypted_));
  return bytes.size();
}

void Channel::receive(redisReader& reader) {
  const auto hand_on = [&](size_t count) {
    if (redisReaderFeed(&reader, incoming_.data(), count) != REDIS_OK) throw std::bad_alloc();
  };
  const std::string_view bytes = receive_raw();
  if (bytes.empty()) return;
  if (!tls_) {
    hand_on(bytes.size());
    return;
  }
  tls_->feed(bytes);
  try {
    while (const size_t count = tls_->read(incoming_)) hand_on(count);
  } catch (const IoError& error) {
    after_last_bytes_ = error;
  }
}

}  // namespace pagedkv::valkey

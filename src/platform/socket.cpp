#include "platform/socket.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <cerrno>

namespace pagedkv {
namespace {

SocketResult to_socket_result(ssize_t count) {
  if (count >= 0) return {.bytes = static_cast<size_t>(count)};
  const bool not_ready = errno == EAGAIN || errno == EWOULDBLOCK || errno == EINTR;
  return {.error = not_ready ? 0 : errno};
}

}  // namespace

size_t longest_socket_path() { return sizeof(sockaddr_un::sun_path) - 1; }

void close_on_exec(int socket) { ::fcntl(socket, F_SETFD, FD_CLOEXEC); }

bool wait_for_socket(int socket, bool or_written, std::chrono::milliseconds timeout) {
  pollfd wanted{socket, static_cast<short>(or_written ? POLLIN | POLLOUT : POLLIN), 0};
  return ::poll(&wanted, 1, static_cast<int>(timeout.count())) > 0;
}

SocketResult send_some(int socket, std::span<const char> bytes) {
  return to_socket_result(::send(socket, bytes.data(), bytes.size(), MSG_DONTWAIT | MSG_NOSIGNAL));
}

SocketResult receive_some(int socket, std::span<char> buffer) {
  const ssize_t count = ::recv(socket, buffer.data(), buffer.size(), MSG_DONTWAIT);
  return count == 0 ? SocketResult{.error = ECONNRESET} : to_socket_result(count);
}

}  // namespace pagedkv

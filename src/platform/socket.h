// Calls on a socket that another library has connected.
#pragma once

#include <chrono>
#include <cstddef>
#include <span>

namespace pagedkv {

/// The most bytes in the path of a Unix socket.
size_t longest_socket_path();

/// Keeps programs that this process starts from inheriting `socket`.
void close_on_exec(int socket);

/// Waits until `socket` can be read or, with `or_written`, written. Returns false at the timeout,
/// and also if a signal ends the wait sooner.
bool wait_for_socket(int socket, bool or_written, std::chrono::milliseconds timeout);

struct SocketResult {
  size_t bytes = 0;  // 0 if the socket was not ready.
  int error = 0;     // An errno value. It is ECONNRESET if the peer has closed the connection.
};

/// Each moves what it can without waiting, and never raises SIGPIPE.
SocketResult send_some(int socket, std::span<const char> bytes);
SocketResult receive_some(int socket, std::span<char> buffer);

}  // namespace pagedkv

// The client's side of TLS, on OpenSSL. It never touches a socket: the caller moves the encrypted
// bytes. So nothing here waits, raises SIGPIPE, or writes to a peer when it is destroyed.
#pragma once

#include <cstddef>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace pagedkv {

/// Files in PEM format. Without `ca_file` and `ca_folder`, the system's authorities are trusted.
struct TlsOptions {
  std::filesystem::path ca_file;
  std::filesystem::path ca_folder;
  std::filesystem::path certificate;  // The client's own, if it has one.
  std::filesystem::path key;          // Empty if the certificate's file holds it.
  std::string key_password;
};

/// What sessions have in common. A file that has changed is read again for the next session.
/// Threads: any may use it, and so may a child of fork().
class TlsContext {
 public:
  /// Errors: InvalidArgument if a file cannot be loaded, or in a build without OpenSSL.
  explicit TlsContext(const TlsOptions& options);
  ~TlsContext();

 private:
  friend class TlsSession;
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

/// One session, for one thread at a time. Errors: IoError with EPROTO. Discard it after one.
class TlsSession {
 public:
  /// The server's certificate must be for one of `names`, which are host names or IP addresses.
  /// The first host name is sent to the server (SNI).
  TlsSession(TlsContext& context, std::vector<std::string> names);
  ~TlsSession();

  /// Takes bytes that came from the server.
  void feed(std::string_view encrypted);
  /// Appends the bytes that are to go to the server.
  void drain(std::string& encrypted);

  /// Goes as far as the bytes fed so far allow. Returns true once the server is verified.
  bool handshake();
  /// Encrypts all of `plain`, for `drain`.
  void write(std::string_view plain);
  /// Decrypts some of what was fed. Returns 0 if that needs more.
  size_t read(std::span<char> plain);

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace pagedkv

#include "platform/tls.h"

#include <arpa/inet.h>
#include <openssl/err.h>
#include <openssl/ssl.h>
#include <openssl/x509v3.h>
#include <pthread.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <mutex>
#include <new>
#include <shared_mutex>
#include <system_error>
#include <utility>

#include "base/check.h"

namespace pagedkv {
namespace {

/// Held around every use of OpenSSL. fork() waits for these, since a child would find OpenSSL's own
/// locks taken for good. It also empties the thread's queue of errors, which other code shares.
class OpenSslCall {
 public:
  OpenSslCall() : lock_(mutex()) { ERR_clear_error(); }
  ~OpenSslCall() { ERR_clear_error(); }

 private:
  static std::shared_mutex& mutex() {
    static auto* const shared = [] {
      // A cache that is destroyed at exit still writes to its stores.
      OPENSSL_init_ssl(OPENSSL_INIT_NO_ATEXIT, nullptr);
      pthread_atfork([] { mutex().lock(); }, [] { mutex().unlock(); },
                     [] { new (&mutex()) std::shared_mutex; });
      return new std::shared_mutex;
    }();
    return *shared;
  }

  std::shared_lock<std::shared_mutex> lock_;
};

/// The first error in the thread's queue, which is the cause of the others.
std::string openssl_reason() {
  const auto error = ERR_peek_error();
  if (ERR_GET_LIB(error) == ERR_LIB_SYS) {
    return std::generic_category().message(ERR_GET_REASON(error));
  }
  const char* reason = ERR_reason_error_string(error);
  return reason != nullptr ? reason : "OpenSSL gives no reason";
}

/// Without a callback, OpenSSL would ask for a key's password on the terminal.
int give_key_password(char* buffer, int size, int, void* password) {
  if (password == nullptr) return 0;
  return static_cast<int>(static_cast<const std::string*>(password)->copy(buffer, size));
}

using SslContext = std::unique_ptr<SSL_CTX, void (*)(SSL_CTX*)>;

SslContext load_context(TlsOptions& options) {
  SslContext owner(SSL_CTX_new(TLS_client_method()), SSL_CTX_free);
  SSL_CTX* context = owner.get();
  if (context == nullptr) fail("cannot start OpenSSL: ", openssl_reason());
  SSL_CTX_set_verify(context, SSL_VERIFY_PEER, nullptr);
  SSL_CTX_set_options(context, SSL_OP_NO_RENEGOTIATION);
  if (SSL_CTX_get_min_proto_version(context) < TLS1_2_VERSION) {
    SSL_CTX_set_min_proto_version(context, TLS1_2_VERSION);
  }

  const auto check = [](int result, const char* what, const std::filesystem::path& path,
                        const char* remedy = "pass a file in PEM format") {
    if (result != 1)
      fail("cannot load ", what, " from ", path, ": ", openssl_reason(), "; ", remedy);
  };
  if (!options.ca_file.empty()) {
    check(SSL_CTX_load_verify_locations(context, options.ca_file.c_str(), nullptr),
          "the CA certificates", options.ca_file);
  }
  if (!options.ca_folder.empty()) {
    std::error_code ignored;
    require(std::filesystem::is_directory(options.ca_folder, ignored), options.ca_folder,
            " is not a directory; pass one that holds CA certificates");
    check(SSL_CTX_load_verify_locations(context, nullptr, options.ca_folder.c_str()),
          "the CA certificates", options.ca_folder);
  }
  if (options.ca_file.empty() && options.ca_folder.empty()) {
    SSL_CTX_set_default_verify_paths(context);
  }
  if (!options.certificate.empty()) {
    SSL_CTX_set_default_passwd_cb(context, give_key_password);
    SSL_CTX_set_default_passwd_cb_userdata(context, &options.key_password);
    check(SSL_CTX_use_certificate_chain_file(context, options.certificate.c_str()),
          "the client's certificate", options.certificate);
    const std::filesystem::path& key = options.key.empty() ? options.certificate : options.key;
    const char* remedy = "pass the certificate's key in PEM format, and its password if it has one";
    check(SSL_CTX_use_PrivateKey_file(context, key.c_str(), SSL_FILETYPE_PEM), "the client's key",
          key, remedy);
    check(SSL_CTX_check_private_key(context), "the client's key", key, remedy);
  }
  return owner;
}

using FileTimes = std::array<std::filesystem::file_time_type, 3>;

FileTimes file_times(const TlsOptions& options) {
  std::error_code ignored;
  return {last_write_time(options.ca_file, ignored), last_write_time(options.certificate, ignored),
          last_write_time(options.key, ignored)};
}

bool is_ip_address(const std::string& name) {
  in_addr address{};
  return name.find(':') != std::string::npos || ::inet_pton(AF_INET, name.c_str(), &address) == 1;
}

bool is_issued_for(X509* certificate, const std::string& name) {
  if (is_ip_address(name)) {
    const std::string without_zone = name.substr(0, name.find('%'));
    return X509_check_ip_asc(certificate, without_zone.c_str(), 0) == 1;
  }
  // OpenSSL takes a leading dot to mean any subdomain.
  return !name.empty() && name.front() != '.' &&
         X509_check_host(certificate, name.data(), name.size(),
                         X509_CHECK_FLAG_NO_PARTIAL_WILDCARDS, nullptr) == 1;
}

[[noreturn]] void fail_tls(const std::string& problem) { throw IoError(problem, EPROTO); }

/// Returns if the call that gave `result` only needs more bytes from the server.
void require_wants_more(const SSL* ssl, int result) {
  const int error = SSL_get_error(ssl, result);
  if (error == SSL_ERROR_WANT_READ) return;
  if (error == SSL_ERROR_ZERO_RETURN) throw IoError("the connection was closed", ECONNRESET);
  if (const auto verdict = SSL_get_verify_result(ssl); verdict != X509_V_OK) {
    fail_tls(concat("its certificate is not trusted: ", X509_verify_cert_error_string(verdict)));
  }
  switch (ERR_GET_REASON(ERR_peek_error())) {
    case SSL_R_TLSV13_ALERT_CERTIFICATE_REQUIRED:
      fail_tls("it requires a client certificate");
    case SSL_R_SSLV3_ALERT_HANDSHAKE_FAILURE:  // TLS 1.2 has no alert for a missing certificate.
      fail_tls(SSL_get_certificate(ssl) == nullptr
                   ? "it requires a client certificate, or ciphers that are not offered"
                   : "it refused the handshake, perhaps for the ciphers that are offered");
    case SSL_R_TLSV1_ALERT_UNKNOWN_CA:
    case SSL_R_SSLV3_ALERT_BAD_CERTIFICATE:
    case SSL_R_SSLV3_ALERT_CERTIFICATE_EXPIRED:
      fail_tls("it refused the client certificate: " + openssl_reason());
    default:
      fail_tls("TLS failed: " + openssl_reason());
  }
}

}  // namespace

struct TlsContext::Impl {
  TlsOptions options;
  std::mutex mutex;  // Guards the rest. It is taken only within an OpenSslCall.
  FileTimes loaded_at;
  SslContext context{nullptr, SSL_CTX_free};

  SSL* new_session() {
    const std::scoped_lock lock(mutex);
    if (const FileTimes times = file_times(options); times != loaded_at) {
      try {
        context = load_context(options);
        loaded_at = times;
      } catch (const InvalidArgument&) {
        ERR_clear_error();  // The files may be half replaced. The old ones serve until next time.
      }
    }
    return SSL_new(context.get());
  }
};

TlsContext::TlsContext(const TlsOptions& options) : impl_(std::make_unique<Impl>()) {
  TlsOptions& own = impl_->options = options;
  for (std::filesystem::path* path : {&own.ca_file, &own.ca_folder, &own.certificate, &own.key}) {
    std::error_code error;  // The working directory may change.
    if (auto whole = absolute(*path, error); !path->empty() && !error) *path = std::move(whole);
  }
  const OpenSslCall call;
  impl_->loaded_at = file_times(own);
  impl_->context = load_context(own);
}

TlsContext::~TlsContext() {
  const OpenSslCall call;
  impl_.reset();
}

struct TlsSession::Impl {
  std::vector<std::string> names;
  std::unique_ptr<SSL, void (*)(SSL*)> ssl{nullptr, SSL_free};
};

TlsSession::TlsSession(TlsContext& context, std::vector<std::string> names) {
  const OpenSslCall call;
  auto impl = std::make_unique<Impl>();
  impl->names = std::move(names);
  impl->ssl.reset(context.impl_->new_session());
  SSL* ssl = impl->ssl.get();
  if (ssl == nullptr) throw std::bad_alloc();
  SSL_set_bio(ssl, BIO_new(BIO_s_mem()), BIO_new(BIO_s_mem()));
  if (SSL_get_rbio(ssl) == nullptr || SSL_get_wbio(ssl) == nullptr) throw std::bad_alloc();
  SSL_set_connect_state(ssl);
  for (std::string& name : impl->names) {
    if (name.ends_with('.')) name.pop_back();  // Certificates and SNI leave out the root's dot.
  }
  const auto host = std::ranges::find_if_not(impl->names, is_ip_address);
  if (host != impl->names.end() && SSL_set_tlsext_host_name(ssl, host->c_str()) != 1) {
    fail_tls("TLS failed: " + openssl_reason());
  }
  impl_ = std::move(impl);
}

TlsSession::~TlsSession() {
  const OpenSslCall call;
  impl_.reset();
}

void TlsSession::feed(std::string_view encrypted) {
  if (encrypted.empty()) return;
  const OpenSslCall call;
  size_t count = 0;
  if (BIO_write_ex(SSL_get_rbio(impl_->ssl.get()), encrypted.data(), encrypted.size(), &count) !=
      1) {
    throw std::bad_alloc();
  }
}

void TlsSession::drain(std::string& encrypted) {
  const OpenSslCall call;
  BIO* outgoing = SSL_get_wbio(impl_->ssl.get());
  size_t count = BIO_ctrl_pending(outgoing);
  if (count == 0) return;
  const size_t start = encrypted.size();
  encrypted.resize(start + count);
  BIO_read_ex(outgoing, encrypted.data() + start, count, &count);
}

// OpenSSL checks the chain. The names are checked here, because OpenSSL would require both a host
// name and an IP address to match where either is enough.
bool TlsSession::handshake() {
  const OpenSslCall call;
  SSL* ssl = impl_->ssl.get();
  if (const int result = SSL_do_handshake(ssl); result != 1) {
    require_wants_more(ssl, result);
    return false;
  }
  X509* certificate = sk_X509_value(SSL_get_peer_cert_chain(ssl), 0);
  if (certificate == nullptr) fail_tls("it sent no certificate");
  std::string tried;
  for (const std::string& name : impl_->names) {
    if (is_issued_for(certificate, name)) return true;
    tried.append(tried.empty() ? "" : " or ").append(name);
  }
  fail_tls("its certificate is not for " + tried);
}

void TlsSession::write(std::string_view plain) {
  if (plain.empty()) return;
  const OpenSslCall call;
  size_t count = 0;
  if (SSL_write_ex(impl_->ssl.get(), plain.data(), plain.size(), &count) != 1) {
    fail_tls("TLS failed: " + openssl_reason());
  }
}

size_t TlsSession::read(std::span<char> plain) {
  const OpenSslCall call;
  size_t count = 0;
  const int result = SSL_read_ex(impl_->ssl.get(), plain.data(), plain.size(), &count);
  if (result == 1) return count;
  require_wants_more(impl_->ssl.get(), result);
  return 0;
}

}  // namespace pagedkv

// TLS in a build without OpenSSL, where making a context is an error.
#include "pagedkv/error.h"
#include "platform/tls.h"

namespace pagedkv {
namespace {

[[noreturn]] void refuse_tls() {
  throw InvalidArgument(
      "TLS needs OpenSSL, which this build lacks; install its headers (libssl-dev) and build "
      "pagedkv from source with -DPAGEDKV_TLS=ON");
}

}  // namespace

struct TlsContext::Impl {};
struct TlsSession::Impl {};

TlsContext::TlsContext(const TlsOptions&) { refuse_tls(); }
TlsContext::~TlsContext() = default;

// NOLINTNEXTLINE(performance-unnecessary-value-param): the real one keeps the names.
TlsSession::TlsSession(TlsContext&, std::vector<std::string>) { refuse_tls(); }
TlsSession::~TlsSession() = default;
void TlsSession::feed(std::string_view) { refuse_tls(); }
void TlsSession::drain(std::string&) { refuse_tls(); }
bool TlsSession::handshake() { refuse_tls(); }
void TlsSession::write(std::string_view) { refuse_tls(); }
size_t TlsSession::read(std::span<char>) { refuse_tls(); }

}  // namespace pagedkv

#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "pagedkv/export.h"

namespace pagedkv {

/// Bytes under keys: where a cache keeps prefixes for other processes. Implement it to keep them
/// elsewhere, or call one with keys of your own. A store may forget any entry at any time.
///
/// Each call returns one status for each key, in order.
/// Errors: a call of which every key fails may throw instead, to give the reason. A cache counts
///         either as a miss and in `store_errors`. Every call must return in bounded time.
/// Threads: any calls may overlap. A cache calls from its callers' threads and from its own.
class PAGEDKV_API Store {
 public:
  /// What became of one key. A status that was never set is a failure.
  enum class Status : uint8_t { kFailed, kOk, kMissing };
  using Bytes = std::span<const std::byte>;
  /// Given a key's index and the size of its value, returns where that many bytes are to go.
  /// A shorter span declines the value, and the key fails.
  using Buffers = std::function<std::span<std::byte>(size_t index, size_t size)>;

  virtual ~Store() = default;

  /// Which keys are present. Changes nothing, not even what is forgotten next.
  virtual std::vector<Status> contains(std::span<const std::string> keys) = 0;

  /// Reads values into the caller's memory. `buffers` is called on the calling thread, at most once
  /// for each key and in any order. A buffer holds a whole value only where the status is `kOk`.
  virtual std::vector<Status> get(std::span<const std::string> keys, const Buffers& buffers) = 0;

  /// Stores `values[i]` under `keys[i]`, in place of any earlier value. Readers see the old value,
  /// the new one or none. The status is `kOk` or `kFailed`.
  virtual std::vector<Status> put(std::span<const std::string> keys,
                                  std::span<const Bytes> values) = 0;
};

/// For `DirectoryStore`.
struct DirectoryOptions {
  int64_t size = int64_t{10} << 30;  ///< In bytes, each file counted in whole blocks of 4 KiB.
};

/// One file for each key, private to its owner, in a directory that any number of processes may
/// share. The entries used longest ago make room for new ones, when the store reaches its size or
/// the disk is full. Other files are left alone.
/// Values are not synced, so a power cut can damage one. A cache's own carry checksums.
/// Errors: InvalidArgument for a key too long for a file name. Any key of 80 bytes fits, and 240
///         of lower-case letters, digits, `-` and `_`.
class PAGEDKV_API DirectoryStore final : public Store {
 public:
  /// Makes the directory if need be, and cuts what it holds down to `size`.
  /// Errors: InvalidArgument for a size below 8 KiB; IoError if the directory cannot be used.
  explicit DirectoryStore(const std::filesystem::path& path, const DirectoryOptions& options = {});

  std::vector<Status> contains(std::span<const std::string> keys) override;
  std::vector<Status> get(std::span<const std::string> keys, const Buffers& buffers) override;
  std::vector<Status> put(std::span<const std::string> keys,
                          std::span<const Bytes> values) override;

 private:
  friend struct BuiltInTouch;
  std::filesystem::path path_;
  int64_t size_;
};

/// Entries in Valkey or Redis, on one server or a cluster. It connects when first used and again
/// after any failure. No message holds the password.
class PAGEDKV_API ValkeyStore final : public Store {
 public:
  /// `url` is `valkey://[[user]:password@]host[:port][,host[:port]...][/database][?options]`, the
  /// same with `valkeys://` for TLS, or `unix://[[user]:password@]/path[?options]`. `redis://` and
  /// `rediss://` work too. The hosts are nodes of one cluster, or a primary and its replicas.
  /// The options, joined by `&`, are `timeout` (2 by default) and `ttl` in seconds, `prefix`, `db`,
  /// `ssl_ca_certs`, `ssl_ca_path`, `ssl_certfile`, `ssl_keyfile` and `ssl_password`.
  /// Errors: InvalidArgument for a malformed URL, a certificate or key that cannot be loaded, or in
  ///         a build without hiredis or, for TLS, without OpenSSL.
  explicit ValkeyStore(std::string_view url);
  ~ValkeyStore() override;

  /// The URL without the user, the password and the options, and so safe to log.
  [[nodiscard]] std::string address() const;

  std::vector<Status> contains(std::span<const std::string> keys) override;
  std::vector<Status> get(std::span<const std::string> keys, const Buffers& buffers) override;
  std::vector<Status> put(std::span<const std::string> keys,
                          std::span<const Bytes> values) override;

 private:
  friend struct BuiltInTouch;
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace pagedkv

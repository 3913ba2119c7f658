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

/// A key-value store in which a cache keeps prefixes for other processes. Implement it to keep them
/// elsewhere, or call one with keys of your own. A store may forget any entry at any time.
///
/// Each call returns one status for each key, in order.
/// Errors: a call of which every key fails may throw instead, to give the reason. A cache treats
/// either as a miss, and counts it in `store_errors`. Every call must return in bounded time.
/// Threads: any calls may overlap. A cache calls from its callers' threads and from its own.
class PAGEDKV_API Store {
 public:
  /// The outcome for one key. The zero value is a failure, so a status that was never set is one.
  enum class Status : uint8_t { kFailed, kOk, kMissing };
  using Bytes = std::span<const std::byte>;  ///< The bytes of one value.
  /// Given a key's index and the size of its value, returns where that many bytes are to go.
  /// A shorter span declines the value, and the key fails.
  using Buffers = std::function<std::span<std::byte>(size_t index, size_t size)>;

  virtual ~Store() = default;

  /// Tells which keys are present. It changes nothing, not even the order of eviction.
  virtual std::vector<Status> contains(std::span<const std::string> keys) = 0;

  /// Reads values into the caller's memory. `buffers` is called on the calling thread, at most once
  /// for each key and in any order. A buffer holds a whole value only where the status is `kOk`.
  virtual std::vector<Status> get(std::span<const std::string> keys, const Buffers& buffers) = 0;

  /// Stores `values[i]` under `keys[i]`, in place of any earlier value. Readers see the old value,
  /// the new one or none. The status is `kOk` or `kFailed`.
  virtual std::vector<Status> put(std::span<const std::string> keys,
                                  std::span<const Bytes> values) = 0;
};

/// The options of `DirectoryStore`.
struct DirectoryOptions {
  /// The most bytes to keep, 10 GiB by default. Each file counts in whole blocks of 4 KiB.
  int64_t size = int64_t{10} << 30;
};

/// A store with one file for each key, in a directory that any number of processes may share. Only
/// their owner can read the files. The least recently used entries are evicted when the store
/// reaches its size or the disk is full. Other files are left alone. Values are not synced, so a
/// power cut can damage one; those that a cache writes carry checksums.
/// Errors: InvalidArgument for a key too long for a file name. Any key of 80 bytes fits, and so
/// does one of 240 lower-case letters, digits, `-` and `_`.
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

/// A store in Valkey or Redis, on one server or a cluster. It connects when first used, and again
/// after any failure. No error message holds the password.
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

  /// Returns the URL without the user, the password and the options, which is safe to log.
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

// ValkeyStore. It sends one command for each key, since a cluster refuses a command whose keys lie
// in different slots.
#include "pagedkv/store.h"

#include <atomic>
#include <cerrno>
#include <chrono>
#include <cstring>
#include <utility>

#include "platform/process.h"
#include "store/touch.h"
#include "store/valkey/router.h"

namespace pagedkv {
namespace {

using Status = Store::Status;
using Interpret = valkey::Router::Interpret;
using Keys = std::span<const std::string>;

/// The commands that differ only in their key, which goes second.
std::vector<valkey::Command> commands_for(const valkey::Command& words, Keys keys) {
  std::vector<valkey::Command> commands(keys.size(), words);
  for (size_t i = 0; i < keys.size(); ++i) commands[i].insert(commands[i].begin() + 1, keys[i]);
  return commands;
}

std::optional<Status> presence(size_t, const redisReply& reply) {
  if (reply.type != REDIS_REPLY_INTEGER) return std::nullopt;
  return reply.integer > 0 ? Status::kOk : Status::kMissing;
}

std::unique_ptr<TlsContext> tls_context_for(const valkey::Url& url) {
  try {
    return url.tls ? std::make_unique<TlsContext>(*url.tls) : nullptr;
  } catch (const InvalidArgument& error) {
    fail("ValkeyStore: ", error.what());
  }
}

}  // namespace

class ValkeyStore::Impl {
 public:
  explicit Impl(valkey::Url url)
      : url_(std::move(url)),
        ttl_(url_.ttl ? std::to_string(url_.ttl->count()) : ""),
        tls_(tls_context_for(url_)),
        current_(new ProcessRouter(url_, tls_.get())) {}

  ~Impl() {
    ProcessRouter* current = current_.load();
    if (current->generation == process_generation()) delete current;
  }

  const valkey::Url& url() const { return url_; }

  std::vector<Status> contains(Keys keys) {
    return router().run(commands_for({"EXISTS"}, prefixed(keys)), presence);
  }

  // EXISTS does not count as a use of a key. TOUCH and PEXPIRE do.
  std::vector<Status> touch(Keys keys) {
    const auto words = url_.ttl ? valkey::Command{"PEXPIRE", ttl_} : valkey::Command{"TOUCH"};
    return run_or_else(touching_, words, {"EXISTS"}, prefixed(keys), presence);
  }

  std::vector<Status> get(Keys keys, const Interpret& interpret) {
    if (!url_.ttl) return router().run(commands_for({"GET"}, prefixed(keys)), interpret);
    return run_or_else(renewing_, {"GETEX", "PX", ttl_}, {"GET"}, prefixed(keys), interpret);
  }

  std::vector<Status> put(Keys keys, std::span<const Bytes> values) {
    const std::vector<std::string> names = prefixed(keys);
    std::vector<valkey::Command> commands = commands_for({"SET"}, names);
    for (size_t i = 0; i < values.size(); ++i) {
      commands[i].emplace_back(reinterpret_cast<const char*>(values[i].data()), values[i].size());
      if (url_.ttl) commands[i].insert(commands[i].end(), {"PX", ttl_});
    }
    return router().run(commands, [](size_t, const redisReply& reply) {
      return reply.type == REDIS_REPLY_STATUS ? std::optional(Status::kOk) : std::nullopt;
    });
  }

 private:
  /// A command that the server may forbid. It is then left out for a minute, which spares the
  /// server's log of refusals and still notices a permission that is granted later.
  class OptionalCommand {
   public:
    bool is_worth_trying() const { return Clock::now() >= forbidden_until_.load(); }
    void note_forbidden() { forbidden_until_ = Clock::now() + std::chrono::minutes(1); }

   private:
    using Clock = std::chrono::steady_clock;
    std::atomic<Clock::time_point> forbidden_until_ = Clock::time_point::min();
  };

  struct ProcessRouter {
    ProcessRouter(const valkey::Url& url, TlsContext* tls) : router(url, tls) {}
    valkey::Router router;
    uint64_t generation = process_generation();
  };

  /// A child of fork() must touch neither its parent's sockets and TLS sessions nor its locks, so
  /// it abandons the router and makes another.
  valkey::Router& router() {
    ProcessRouter* current = current_.load();
    if (current->generation != process_generation()) {
      auto fresh = std::make_unique<ProcessRouter>(url_, tls_.get());
      if (current_.compare_exchange_strong(current, fresh.get())) current = fresh.release();
    }
    return current->router;
  }

  std::vector<std::string> prefixed(Keys keys) const {
    std::vector<std::string> names;
    names.reserve(keys.size());
    for (const std::string& key : keys) names.push_back(url_.prefix + key);
    return names;
  }

  /// Runs `wanted`, and `plain` for the keys for which that fails: the user may lack the
  /// permission, and a replica refuses to change an expiry.
  std::vector<Status> run_or_else(OptionalCommand& permission, const valkey::Command& wanted,
                                  const valkey::Command& plain, Keys keys,
                                  const Interpret& interpret) {
    std::vector<std::optional<Status>> results(keys.size());
    const auto run_unanswered = [&](const valkey::Command& words) {
      std::vector<size_t> indices;
      std::vector<std::string> rest;
      for (size_t i = 0; i < keys.size(); ++i) {
        if (results[i]) continue;
        indices.push_back(i);
        rest.push_back(keys[i]);
      }
      router().run(commands_for(words, rest), [&](size_t index, const redisReply& reply) {
        return results[indices[index]] = interpret(indices[index], reply);
      });
    };
    try {
      if (permission.is_worth_trying()) run_unanswered(wanted);
    } catch (const IoError& error) {
      if (error.code() == EPERM) permission.note_forbidden();
    }
    Outcomes outcomes(keys.size());
    try {
      run_unanswered(plain);
    } catch (const IoError& error) {
      outcomes.note_error(error);
    }
    for (size_t i = 0; i < keys.size(); ++i) outcomes.set(i, results[i].value_or(Status::kFailed));
    return std::move(outcomes).finish();
  }

  const valkey::Url url_;
  const std::string ttl_;  // In milliseconds.
  const std::unique_ptr<TlsContext> tls_;
  std::atomic<ProcessRouter*> current_;
  OptionalCommand touching_;
  OptionalCommand renewing_;
};

ValkeyStore::ValkeyStore(std::string_view url)
    : impl_(std::make_unique<Impl>(valkey::parse_url(url))) {
  BuiltInTouch::linked_valkey = &BuiltInTouch::if_valkey;
}

ValkeyStore::~ValkeyStore() = default;

std::string ValkeyStore::address() const { return impl_->url().text(); }

std::vector<Status> ValkeyStore::contains(Keys keys) { return impl_->contains(keys); }

std::optional<std::vector<Status>> BuiltInTouch::if_valkey(Store& store, Keys keys) {
  auto* valkey = dynamic_cast<ValkeyStore*>(&store);
  return valkey != nullptr ? std::optional(valkey->impl_->touch(keys)) : std::nullopt;
}

std::vector<Status> ValkeyStore::get(Keys keys, const Buffers& buffers) {
  return impl_->get(keys, [&](size_t index, const redisReply& reply) -> std::optional<Status> {
    if (reply.type == REDIS_REPLY_NIL) return Status::kMissing;
    if (reply.type != REDIS_REPLY_STRING) return std::nullopt;
    const std::span<std::byte> buffer = buffers(index, reply.len);
    if (buffer.size() < reply.len) return Status::kFailed;
    if (reply.len > 0) std::memcpy(buffer.data(), reply.str, reply.len);
    return Status::kOk;
  });
}

std::vector<Status> ValkeyStore::put(Keys keys, std::span<const Bytes> values) {
  require_pairs(keys, values);
  return impl_->put(keys, values);
}

}  // namespace pagedkv

// ValkeyStore. It sends one command for each key, since a cluster refuses a command whose keys lie
// in different slots.
#include "pagedkv/store.h"

#include <atomic>
#include <cstring>
#include <utility>

#include "platform/process.h"
#include "store/valkey/router.h"

namespace pagedkv {
namespace {

std::vector<valkey::Command> commands_for(std::string_view verb,
                                          std::span<const std::string> keys) {
  std::vector<valkey::Command> commands;
  commands.reserve(keys.size());
  for (const std::string& key : keys) commands.push_back({verb, key});
  return commands;
}

}  // namespace

/// A child of fork() must touch neither its parent's sockets nor its locks, so it abandons the
/// router and makes another.
class ValkeyStore::Impl {
 public:
  explicit Impl(valkey::Url url) : url_(std::move(url)), current_(new ProcessRouter(url_)) {}

  ~Impl() {
    ProcessRouter* current = current_.load();
    if (current->generation == process_generation()) delete current;
  }

  const valkey::Url& url() const { return url_; }

  valkey::Router& router() {
    ProcessRouter* current = current_.load();
    if (current->generation != process_generation()) {
      auto fresh = std::make_unique<ProcessRouter>(url_);
      if (current_.compare_exchange_strong(current, fresh.get())) current = fresh.release();
    }
    return current->router;
  }

 private:
  struct ProcessRouter {
    explicit ProcessRouter(const valkey::Url& url) : router(url) {}
    valkey::Router router;
    uint64_t generation = process_generation();
  };

  const valkey::Url url_;
  std::atomic<ProcessRouter*> current_;
};

ValkeyStore::ValkeyStore(std::string_view url)
    : impl_(std::make_unique<Impl>(valkey::parse_url(url))) {}

ValkeyStore::~ValkeyStore() = default;

std::string ValkeyStore::address() const {
  return "valkey://" + impl_->url().address.text() + "/" + std::to_string(impl_->url().database);
}

std::vector<Store::Status> ValkeyStore::contains(std::span<const std::string> keys) {
  return impl_->router().run(commands_for("EXISTS", keys), [](size_t, const redisReply& reply) {
    if (reply.type != REDIS_REPLY_INTEGER) return Status::kFailed;
    return reply.integer > 0 ? Status::kOk : Status::kMissing;
  });
}

std::vector<Store::Status> ValkeyStore::get(std::span<const std::string> keys,
                                            const Buffers& buffers) {
  return impl_->router().run(commands_for("GET", keys), [&](size_t index, const redisReply& reply) {
    if (reply.type == REDIS_REPLY_NIL) return Status::kMissing;
    if (reply.type != REDIS_REPLY_STRING) return Status::kFailed;
    const std::span<std::byte> buffer = buffers(index, reply.len);
    if (buffer.size() < reply.len) return Status::kFailed;
    if (reply.len > 0) std::memcpy(buffer.data(), reply.str, reply.len);
    return Status::kOk;
  });
}

std::vector<Store::Status> ValkeyStore::put(std::span<const std::string> keys,
                                            std::span<const Bytes> values) {
  require_pairs(keys, values);
  std::vector<valkey::Command> commands = commands_for("SET", keys);
  for (size_t i = 0; i < values.size(); ++i) {
    commands[i].emplace_back(reinterpret_cast<const char*>(values[i].data()), values[i].size());
  }
  return impl_->router().run(commands, [](size_t, const redisReply& reply) {
    return reply.type == REDIS_REPLY_STATUS ? Status::kOk : Status::kFailed;
  });
}

}  // namespace pagedkv

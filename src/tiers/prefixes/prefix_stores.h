// A cache's stores: when its sequences are written to them, and how they come back.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "tiers/prefixes/prefetcher.h"
#include "tiers/prefixes/store_set.h"
#include "tiers/prefixes/write_queue.h"
#include "tiers/store_tier.h"

namespace pagedkv {

class PrefixStores final : public StoreTier {
 public:
  PrefixStores(const TransferContext& context, std::vector<std::shared_ptr<Store>> stores)
      : context_(context),
        stores_(std::move(stores)),
        queue_(context, stores_),
        prefetcher_(context, stores_, queue_) {}

  void set_owner(const std::weak_ptr<void>& owner) override;

  void extend_hit(Lock& lock, std::optional<SequencePages>& hit, const std::string& scope,
                  std::span<const Token> prompt, int64_t longest) override;
  void prefetch(const std::string& scope, std::span<const Token> prompt, int64_t longest,
                std::promise<void> done) override {
    prefetcher_.add(scope, {prompt.begin(), prompt.end()}, longest, std::move(done));
  }

  void opened(SequencePages& sequence) override;
  void committed(std::span<const PendingAppend> batch, std::span<const Accepted> accepted,
                 bool per_token) override;
  void closing(SequencePages& sequence) override;

  [[nodiscard]] bool idle() const override { return queue_.idle() && prefetcher_.idle(); }
  [[nodiscard]] bool fits(std::span<const int64_t> counts) const override;
  bool make_room(Lock& lock, std::span<const int64_t> counts, int64_t sequences,
                 bool only_asking) override;
  void release_pages(Lock& lock) override { queue_.make_room(lock, 0, false); }
  void wait_for_copying(Lock& lock) override { queue_.wait_for_copying(lock); }

  [[nodiscard]] bool is_flushed() const override;
  void flush(Lock& lock) override;
  bool drain(Lock& lock, Deadline deadline) override;
  void stop(Lock& lock) override;

  [[nodiscard]] int64_t errors() const override { return stores_.errors(); }
  [[nodiscard]] std::optional<std::string> last_error() const override {
    return stores_.last_error();
  }

  [[nodiscard]] WriteQueue& queue() { return queue_; }

 private:
  /// What a sequence has committed since its last, partial block was queued.
  struct Unwritten {
    int64_t tokens = 0;
    bool opened = false;  // It came from a look-up or a file, not from a fork.
  };

  void queue_tail(SequencePages& sequence);
  void queue_tails();

  const TransferContext& context_;
  StoreSet stores_;
  WriteQueue queue_;
  Prefetcher prefetcher_;
  std::unordered_map<SequencePages*, Unwritten> unwritten_;
};

}  // namespace pagedkv

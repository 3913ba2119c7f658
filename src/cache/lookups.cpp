// The calls that find a prompt's prefix, in memory and in the stores.
#include <algorithm>
#include <chrono>
#include <future>
#include <utility>

#include "base/check.h"
#include "base/interrupt.h"
#include "cache/impl.h"

namespace pagedkv {
namespace {

/// The part of `prompt` that a hit may cover.
std::span<const Token> reusable_part(std::string_view call, std::span<const Token> prompt,
                                     const LookupOptions& options) {
  const int64_t limit = options.limit.value_or(kEndless);
  require(limit >= 0, call, ": limit is ", limit, "; it cannot be negative");
  // The last token is always computed, since the model needs its output.
  return prompt.first(std::clamp<int64_t>(std::ssize(prompt) - 1, 0, limit));
}

bool ends_within(std::string_view call, const std::unique_ptr<detail::PrefetchImpl>& impl,
                 std::chrono::milliseconds timeout) {
  require(impl != nullptr, call, ": the prefetch was moved from");
  require(impl->generation == process_generation(), call,
          ": the prefetch was started before this process forked; start another in the child");
  return impl->done.wait_for(timeout) == std::future_status::ready;
}

}  // namespace

Sequence Cache::sequence(std::span<const Token> prompt, const LookupOptions& options) {
  detail::CacheImpl& cache = detail::impl_of("sequence", impl_);
  const std::span<const Token> wanted = reusable_part("sequence", prompt, options);
  auto sequence = std::make_shared<detail::SequenceImpl>(impl_);
  auto lock = cache.lock("sequence");
  std::optional<SequencePages>& hit = sequence->pages;
  hit.emplace(cache.manager.open(options.scope, wanted));
  if (cache.stores) {
    if (options.stores) {
      cache.stores->extend_hit(lock, hit, options.scope, prompt, std::ssize(wanted));
    }
    cache.stores->opened(*hit);
  }
  cache.lookup_tokens += std::ssize(prompt);
  cache.hit_tokens += hit->length;
  return detail::Access::wrap(std::move(sequence));
}

int64_t Cache::match(std::span<const Token> prompt, const LookupOptions& options) const {
  detail::CacheImpl& cache = detail::impl_of("match", impl_);
  const std::span<const Token> wanted = reusable_part("match", prompt, options);
  const auto lock = cache.lock("match");
  return cache.manager.index().match(options.scope, wanted);
}

Prefetch Cache::prefetch(std::span<const Token> prompt, const LookupOptions& options) {
  detail::CacheImpl& cache = detail::impl_of("prefetch", impl_);
  const std::span<const Token> wanted = reusable_part("prefetch", prompt, options);
  std::promise<void> done;
  auto prefetch = std::make_unique<detail::PrefetchImpl>();
  prefetch->done = done.get_future();
  const auto lock = cache.lock("prefetch");
  if (cache.stores && options.stores &&
      cache.manager.index().match(options.scope, wanted) < std::ssize(wanted)) {
    cache.stores->prefetch(options.scope, prompt, std::ssize(wanted), std::move(done));
  } else {
    done.set_value();
  }
  return detail::Access::wrap(std::move(prefetch));
}

Prefetch::Prefetch(Prefetch&&) noexcept = default;
Prefetch& Prefetch::operator=(Prefetch&&) noexcept = default;
Prefetch::~Prefetch() = default;

bool Prefetch::done() const { return ends_within("done", impl_, {}); }

void Prefetch::wait() const {
  while (!ends_within("wait", impl_, kInterruptPeriod)) check_interrupt();
}

}  // namespace pagedkv

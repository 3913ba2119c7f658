#include "pagedkv/cache.h"

#include <algorithm>
#include <charconv>
#include <limits>
#include <utility>

#include "backend/cpu/cpu_backend.h"
#include "backend/cuda/cuda_backend.h"
#include "base/check.h"
#include "cache/batch.h"
#include "cache/impl.h"
#include "platform/thread_pool.h"
#include "tiers/identity.h"

namespace pagedkv {
namespace {

constexpr int64_t kMaxThreads = 4096;
constexpr size_t kMaxModelId = 65536;

/// The caller's kernels get one table for all layers, and pagedkv never sees a tensor.
void check_external(const CacheOptions& options) {
  constexpr std::string_view kWhere = "Cache: device \"external\" ";
  require(options.states.empty(), kWhere, "stores nothing, so it cannot hold states");
  for (size_t i = 0; i < options.layers.size(); ++i) {
    const Layer& layer = options.layers[i];
    require(!layer.rope, kWhere, "sees no keys, so it cannot apply the rope of layer ", i);
    const Layer& first = options.layers[0];
    require(
        layer.window == first.window && layer.chunk == first.chunk && layer.latent == first.latent,
        kWhere, "cannot mix kinds of layer, but layer ", i,
        " differs from layer 0 in chunk, window or latent; make a cache for each kind");
  }
}

void check_spill(const CacheOptions& options) {
  require(options.device == "cpu", "Cache: spill is given with device \"", options.device,
          R"("; only "cpu" can spill)");
  require(!options.spill->directory.empty(), "Cache: the directory of spill is empty; give a path");
  require(options.spill->size > 0 && options.spill->size < kEndless, "Cache: the size of spill is ",
          options.spill->size, "; give it in bytes, above 0 and below 2^61");
  require(options.memory < kEndless, "Cache: memory is ", options.memory,
          " bytes, more than this system can address; give less");
}

void check_stores(const CacheOptions& options) {
  require(options.device != "external",
          R"(Cache: stores are given with device "external", where the caller holds the tensors)");
  require(!options.model_id.empty(),
          "Cache: stores are given without a model_id; give one that names the weights and the "
          "shard, and change it whenever they change");
  require(std::ranges::count(options.stores, nullptr) == 0,
          "Cache: stores holds a null pointer; give stores only");
}

Device parse_device(std::string_view name) {
  if (name == "cpu" || name == "external") return {};
  if (name == "cuda") return Device::cuda();
  constexpr std::string_view kPrefix = "cuda:";
  int32_t index = -1;
  const char* end = name.data() + name.size();
  const bool parsed = name.starts_with(kPrefix) &&
                      std::from_chars(name.data() + kPrefix.size(), end, index).ptr == end;
  require(parsed && index >= 0, "Cache: device is \"", name,
          R"("; give "cpu", "cuda:N" or "external")");
  return Device::cuda(index);
}

const CacheOptions& checked(const CacheOptions& options) {
  require(options.memory > 0, "Cache: memory is ", options.memory, "; give the budget in bytes");
  require(options.rewind >= 0, "Cache: rewind is ", options.rewind, "; it cannot be negative");
  require(options.threads >= 0 && options.threads <= kMaxThreads, "Cache: threads is ",
          options.threads, "; it must be from 1 to ", kMaxThreads, ", or be left out");
  require(options.threads == 0 || options.executor == nullptr,
          "Cache: both threads and executor are given; give one");
  if (options.device == "external") check_external(options);
  if (options.spill) check_spill(options);
  require(options.model_id.size() <= kMaxModelId, "Cache: model_id has ", options.model_id.size(),
          " bytes; ", kMaxModelId, " is the most, so give a digest of it");
  if (!options.stores.empty()) check_stores(options);
  return options;
}

std::shared_ptr<Executor> executor_for(const CacheOptions& options) {
  if (options.executor != nullptr) return options.executor;
  return options.threads > 0 ? make_thread_pool(options.threads) : default_executor();
}

std::shared_ptr<detail::CacheImpl> make_impl(const CacheOptions& options) {
  // An inherited cache may have been copied in the middle of a change, so it is never destroyed.
  return {new detail::CacheImpl(checked(options)), [](detail::CacheImpl* impl) {
            if (!impl->inherited()) delete impl;
          }};
}

/// Sequences may keep the cache alive, but its threads end with the handle.
void stop_writing(const std::shared_ptr<detail::CacheImpl>& impl) {
  if (impl == nullptr || !impl->stores || impl->inherited()) return;
  std::unique_lock lock(impl->mutex);
  impl->stores->stop(lock);
}

/// A batch, and the pages that it needs.
struct SizedBatch {
  std::vector<PendingAppend> appends;
  PageNeeds needs;
};

/// Writes and prefetches that are under way first get out of the batch's way, for which the lock
/// may be released for a while.
SizedBatch size_batch(std::string_view call, detail::CacheImpl& cache,
                      std::unique_lock<std::mutex>& lock, std::span<const Append> batch,
                      const StepOptions& options, bool only_asking) {
  for (bool busy = cache.stores && !cache.stores->idle();;) {
    SizedBatch sized{resolve_batch(call, cache, batch, options), {}};
    sized.needs = page_needs(cache.manager, sized.appends, options.per_token);
    if (!busy) return sized;
    busy = cache.stores->make_room(lock, sized.needs.counts, std::ssize(batch), only_asking);
  }
}

}  // namespace

namespace detail {

CacheImpl& impl_of(std::string_view call, const std::shared_ptr<CacheImpl>& impl) {
  require(impl != nullptr, call, ": the cache was moved from");
  return *impl;
}

CacheImpl::CacheImpl(const CacheOptions& options)
    : device(parse_device(options.device)),
      model(options.layers, options.states, options.page_size),
      manager(model, options.memory, options.rewind, options.spill ? options.spill->size : 0),
      identity(describe_model(options, model)) {
  const int64_t capacity = manager.pool().memory().capacity();
  if (options.device == "external") {
    const int64_t pages = capacity / model.groups[0].page_bytes;
    require(pages <= std::numeric_limits<int32_t>::max(), "Cache: memory makes ", pages,
            " pages, more than a 32-bit page id can name; give less, or raise page_size");
    return;
  }
  executor = executor_for(options);
  if (device.kind == Device::Kind::kCuda) {
    backend = cuda::make_backend(model, capacity, device.index);
  } else {
    MappedFile spill{.address = manager.pool().spill().address(),
                     .bytes = manager.pool().spill().capacity()};
    if (options.spill) {
      spill.descriptor = spill_file.emplace(options.spill->directory, spill.bytes).descriptor();
    }
    backend = cpu::make_backend(model, capacity, executor, spill);
  }
  manager.pool().set_mover([this](std::span<const PageMove> moves) { backend->move_pages(moves); });
  context.emplace(TransferContext{mutex, manager, *backend, *executor, identity,
                                  [this](PendingLoad& load) { return reserve(load); }});
  if (!options.stores.empty()) stores = make_store_tier(*context, options.stores);
}

void CacheImpl::check_stream(std::string_view call, Stream stream) const {
  require(stream == nullptr || device.kind == Device::Kind::kCuda, call,
          ": a stream is given, but the cache is not on CUDA; leave it out");
}

void CacheImpl::check_process(std::string_view call) const {
  require(!inherited(), call,
          ": the cache was made before this process forked; make a new one in the child");
}

std::unique_lock<std::mutex> CacheImpl::lock(std::string_view call) {
  check_process(call);
  return std::unique_lock(mutex);
}

Backend& CacheImpl::storage(std::string_view call) const {
  require(!is_external(), call,
          R"(: not available on device "external", where the caller holds the tensors)");
  return *backend;
}

const LayerSpec& CacheImpl::layer(std::string_view call, int64_t index) const {
  require(index >= 0 && index < std::ssize(model.layers), call, ": layer is ", index,
          ", but the cache has ", model.layers.size(), " layers, counted from 0");
  return model.layers[index];
}

}  // namespace detail

// NOLINTNEXTLINE(performance-unnecessary-value-param): by value, to take a braced list.
Cache::Cache(CacheOptions options) : impl_(make_impl(options)) {
  if (impl_->stores) impl_->stores->set_owner(impl_);
}

Cache::Cache(Cache&&) noexcept = default;
Cache::~Cache() { stop_writing(impl_); }

Cache& Cache::operator=(Cache&& other) noexcept {
  stop_writing(std::exchange(impl_, std::exchange(other.impl_, nullptr)));
  return *this;
}

Step Cache::step(std::span<const Append> batch, const StepOptions& options) {
  detail::CacheImpl& cache = impl_of("step", impl_);
  cache.check_stream("step", options.stream);
  auto step = std::make_unique<detail::StepImpl>();
  step->cache = impl_;
  step->per_token = options.per_token;
  step->sequences.reserve(batch.size());
  SizedBatch sized;
  auto lock = cache.lock_for_pages("step", [&](std::unique_lock<std::mutex>& held) {
    sized = size_batch("step", cache, held, batch, options, false);
    return std::span(sized.needs.counts);
  });
  for (size_t i = 0; i < batch.size(); ++i) {
    sized.appends[i].tokens.assign(batch[i].tokens.begin(), batch[i].tokens.end());
  }
  step->transaction.emplace(cache.manager, std::move(sized.appends), options.per_token,
                            sized.needs);
  for (const Append& append : batch) {
    step->sequences.push_back(detail::Access::impl(*append.sequence));
  }
  lock.unlock();
  step->start(options.stream);
  return detail::Access::wrap(std::move(step));
}

bool Cache::fits(std::span<const Append> batch, const StepOptions& options) const {
  detail::CacheImpl& cache = impl_of("fits", impl_);
  auto lock = cache.lock("fits");
  // A scheduler asks again for each request that it adds, and mostly there is room to spare.
  const std::vector<int64_t> most = most_pages("fits", cache, batch, options);
  if (!most.empty() && cache.manager.pool().fits(most)) return true;
  const SizedBatch sized = size_batch("fits", cache, lock, batch, options, true);
  const std::span<const int64_t> counts = sized.needs.counts;
  return cache.stores ? cache.stores->fits(counts) : cache.manager.pool().fits(counts);
}

void Cache::drop_cached() {
  detail::CacheImpl& cache = impl_of("drop_cached", impl_);
  cache.check_process("drop_cached");
  cache.shrink_spill();
  auto lock = cache.lock("drop_cached");
  if (cache.stores) cache.stores->release_pages(lock);
  cache.manager.pool().drop_cached();
  lock.unlock();
  if (!cache.is_external()) cache.discard_empty_slabs();
}

Stats Cache::stats() const {
  detail::CacheImpl& cache = impl_of("stats", impl_);
  auto lock = cache.lock("stats");
  if (cache.stores) cache.stores->wait_for_copying(lock);
  const Pool& pool = cache.manager.pool();
  return {.page_size = cache.model.page_size,
          .used_bytes = pool.memory().used_bytes(),
          .cached_bytes = pool.cached_bytes(),
          .free_bytes = pool.free_bytes(),
          .spilled_bytes = pool.spill().used_bytes(),
          .lookup_tokens = cache.lookup_tokens,
          .hit_tokens = cache.hit_tokens,
          .evicted_pages = pool.evicted_pages(),
          .store_errors = cache.stores ? cache.stores->errors() : 0};
}

int64_t Cache::page_count() const {
  detail::CacheImpl& cache = impl_of("page_count", impl_);
  require(cache.is_external(),
          R"(page_count: only device "external" hands out page ids; see stats for sizes)");
  return cache.manager.pool().memory().capacity() / cache.model.groups[0].page_bytes;
}

}  // namespace pagedkv

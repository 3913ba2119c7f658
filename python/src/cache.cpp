// The core of pagedkv.Cache, which pagedkv/_cache.py wraps.
#include "pagedkv/cache.h"

#include <algorithm>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "bindings.h"
#include "handles.h"
#include "options.h"
#include "stores.h"
#include "torch_threads.h"

namespace pagedkv::python {
namespace {

struct CacheHandle {
  // A cache's destructor waits for its stores, and those written in Python need the GIL.
  ~CacheHandle() {
    if (has_stores) without_gil([&] { const Cache ending = std::move(cache); });
  }

  Cache cache;
  std::shared_ptr<const Model> model;
  bool has_stores = false;
};

/// The appends of a step, and everything that they point to.
class Batch {
 public:
  Batch(nb::handle batch, const char* call)
      : entries_(to_pairs(batch, {call, "batch"}, "a dict from sequences to counts or token ids")) {
    for (const auto& [key, value] : entries_) {
      Append& append = appends_.emplace_back();
      append.sequence = &to_sequence(key, {call, "a key of batch"});
      if (is_scalar(value)) {
        append.count = to_int(value, {call, "a count in batch"});
      } else {
        append.tokens = lists_.emplace_back(to_ints(value, {call, "the token ids in batch"}));
      }
    }
  }

  void set_parents(nb::handle parents) {
    constexpr Argument kParents{"step", "parents"};
    for (const auto& [key, value] : to_pairs(parents, kParents, "a dict from sequences to lists")) {
      Append& append = append_of(to_sequence(key, {"step", "a key of parents"}), kParents);
      append.parents = lists_.emplace_back(to_ints(value, kParents));
      // C++ would take an empty list for a chain.
      if (append.parents.empty() && size_of(append) > 0) {
        refuse(kParents, "holds an empty list; pass one parent for each new token");
      }
    }
  }

  void set_bidirectional(nb::handle ranges) {
    constexpr Argument kRanges{"step", "bidirectional"};
    for (const auto& [key, value] :
         to_pairs(ranges, kRanges, "a dict from sequences to lists of (start, stop)")) {
      Append& append = append_of(to_sequence(key, {"step", "a key of bidirectional"}), kRanges);
      append.bidirectional =
          ranges_.emplace_back(to_ranges(value, {"step", "a value of bidirectional"}));
    }
  }

  [[nodiscard]] const std::vector<Append>& appends() const { return appends_; }

  /// Only for a batch that the cache has accepted: any other may overflow.
  [[nodiscard]] int64_t tokens() const {
    int64_t total = 0;
    for (const Append& append : appends_) total += size_of(append);
    return total;
  }

 private:
  static int64_t size_of(const Append& append) { return append.count + std::ssize(append.tokens); }

  Append& append_of(const Sequence& sequence, Argument argument) {
    const auto append = std::ranges::find(appends_, &sequence, &Append::sequence);
    if (append == appends_.end()) refuse(argument, "names a sequence that is not in the batch");
    return *append;
  }

  std::vector<std::pair<nb::object, nb::object>> entries_;
  std::vector<std::vector<int64_t>> lists_;  // Growing it moves the lists, not their elements.
  std::vector<std::vector<Range>> ranges_;
  std::vector<Append> appends_;
};

void make_cache(CacheHandle* self, nb::handle layers, nb::handle memory, nb::handle states,
                nb::handle page_size, nb::handle rewind, nb::handle device, nb::handle gpu,
                nb::handle threads, nb::handle torch_library, nb::handle spill, nb::handle model_id,
                nb::handle stores) {
  CacheOptions options{.memory = to_int(memory, {"Cache", "memory"}),
                       .page_size = to_int(page_size, {"Cache", "page_size"}),
                       .rewind = to_int(rewind, {"Cache", "rewind"}),
                       .device = to_text(device, {"Cache", "device"})};
  if (!threads.is_none()) {
    options.threads = to_int(threads, {"Cache", "threads"});
    if (options.threads < 1) refuse({"Cache", "threads"}, threads, "at least 1, or None");
  }
  if (!torch_library.is_none()) {
    options.executor = borrow_torch_threads(nb::cast<nb::bytes>(torch_library).c_str());
  }
  if (!spill.is_none()) {
    const auto directory = nb::cast<nb::bytes>(spill[0]);
    options.spill = {std::string(directory.c_str(), directory.size()),
                     to_int(spill[1], {"Spill", "size"})};
  }
  options.model_id = unless_none(to_text, model_id, {"Cache", "model_id"}).value_or("");
  for (const nb::handle store : stores) options.stores.push_back(to_store(store));
  const bool has_stores = !options.stores.empty();
  auto model = std::make_shared<Model>();
  if (!gpu.is_none()) model->device = Device::cuda(nb::cast<int32_t>(gpu));
  for (const nb::handle layer : layers) options.layers.push_back(to_layer(layer));
  model->layers = options.layers;
  for (const nb::handle item : states) {
    const State& state = options.states.emplace_back(to_state(item));
    const Kind kind = nb::cast<bool>(item.attr("_in_torch")) ? Kind::kTorch : Kind::kNumPy;
    model->states.push_back({state.shape, state.dtype, kind});
  }
  new (self) CacheHandle{Cache(std::move(options)), std::move(model), has_stores};
}

SequenceHandle make_sequence(CacheHandle& self, nb::handle tokens, nb::handle scope,
                             nb::handle limit) {
  std::vector<Token> prompt;
  if (!tokens.is_none()) prompt = to_ints(tokens, {"sequence", "tokens"});
  const LookupOptions options{
      .scope = unless_none(to_text, scope, {"sequence", "scope"}).value_or(""),
      .limit = unless_none(to_int, limit, {"sequence", "limit"})};
  return {without_gil([&] { return self.cache.sequence(prompt, options); }), self.model};
}

SequenceHandle load(CacheHandle& self, nb::handle path) {
  const std::string name = to_path(path, {"load", "path"});
  return {without_gil([&] { return self.cache.load(name); }), self.model};
}

void flush(CacheHandle& self) {
  without_gil([&] { self.cache.flush(); });
}

StepHandle make_step(CacheHandle& self, nb::handle entries, nb::handle parents,
                     nb::handle bidirectional, nb::handle per_token, nb::handle stream,
                     nb::handle stream_owner) {
  Batch batch(entries, "step");
  if (!parents.is_none()) batch.set_parents(parents);
  if (!bidirectional.is_none()) batch.set_bidirectional(bidirectional);
  const StepOptions options{.per_token = to_bool(per_token, {"step", "per_token"}),
                            .stream = to_stream(stream)};
  Step step = without_gil([&] { return self.cache.step(batch.appends(), options); });
  return {nb::borrow(stream_owner),    options.stream, std::move(step), self.model,
          std::ssize(batch.appends()), batch.tokens()};
}

bool fits(const CacheHandle& self, nb::handle entries, nb::handle per_token) {
  const Batch batch(entries, "fits");
  return self.cache.fits(batch.appends(), {.per_token = to_bool(per_token, {"fits", "per_token"})});
}

nb::dict stats(const CacheHandle& self) {
  const Stats now = self.cache.stats();
  nb::dict fields;
  fields["page_size"] = now.page_size;
  fields["used_bytes"] = now.used_bytes;
  fields["cached_bytes"] = now.cached_bytes;
  fields["free_bytes"] = now.free_bytes;
  fields["spilled_bytes"] = now.spilled_bytes;
  fields["lookup_tokens"] = now.lookup_tokens;
  fields["hit_tokens"] = now.hit_tokens;
  fields["evicted_pages"] = now.evicted_pages;
  fields["store_errors"] = now.store_errors;
  return fields;
}

void drop_cached(CacheHandle& self) {
  without_gil([&] { self.cache.drop_cached(); });
}

}  // namespace

void bind_cache(nb::module_& module) {
  nb::class_<CacheHandle>(module, "Cache")
      .def("__init__", make_cache, any("layers"), any("memory"), any("states"), any("page_size"),
           any("rewind"), any("device"), any("gpu"), any("threads"), any("torch_library"),
           any("spill"), any("model_id"), any("stores"))
      .def("load", load, any("path"))
      .def("flush", flush)
      .def("sequence", make_sequence, any("tokens"), any("scope"), any("limit"))
      .def("step", make_step, any("batch"), any("parents"), any("bidirectional"), any("per_token"),
           any("stream"), any("stream_owner"))
      .def("fits", fits, any("batch"), any("per_token"))
      .def("stats", stats)
      .def("page_count", [](const CacheHandle& self) { return self.cache.page_count(); })
      .def("drop_cached", drop_cached);
}

}  // namespace pagedkv::python

#include "c/arguments.h"
#include "c/handles.h"
#include "c/options.h"

using namespace pagedkv;
using namespace pagedkv::c;

namespace {

/// The appends of a step, and the ranges that they point to.
class Appends {
 public:
  Appends(const pagedkv_append* batch, int64_t count)
      : appends_(read_each(batch, count, "batch",
                           [this](const pagedkv_append& append) { return convert(append); })) {}

  [[nodiscard]] std::span<const Append> all() const { return appends_; }

 private:
  Append convert(const pagedkv_append& append) {
    const auto each_token = [&](const int64_t* values, const char* name) {
      return values != nullptr ? array(values, append.count, name) : std::span<const int64_t>();
    };
    Append result{.sequence = &required(append.sequence, "a sequence of batch").sequence,
                  .count = append.count,
                  .tokens = each_token(append.tokens, "tokens"),
                  .parents = each_token(append.parents, "parents")};
    check_counted(append.bidirectional, append.bidirectional_count, "bidirectional",
                  "bidirectional_count");
    if (append.bidirectional_count != 0) {
      result.bidirectional = ranges_.emplace_back(
          to_ranges(append.bidirectional, append.bidirectional_count, "bidirectional"));
    }
    return result;
  }

  std::vector<std::vector<Range>> ranges_;  // Growing it moves the lists, not their elements.
  std::vector<Append> appends_;
};

LookupOptions to_lookup_options(const pagedkv_lookup_options* options) {
  const pagedkv_lookup_options given = read(options, "options");
  return {.scope = given.scope != nullptr ? given.scope : "",
          .limit = flagged(given.has_limit, given.limit, "limit"),
          .stores = given.no_stores == 0};
}

StepOptions to_step_options(const pagedkv_step_options* options) {
  const pagedkv_step_options given = read(options, "options");
  return {.per_token = given.per_token != 0, .stream = static_cast<Stream>(given.stream)};
}

}  // namespace

pagedkv_status pagedkv_cache_create(const pagedkv_cache_options* options, pagedkv_cache** cache) {
  return create(__func__, cache, [&] { return Cache(to_cache_options(options)); });
}

void pagedkv_cache_destroy(pagedkv_cache* cache) { delete cache; }

pagedkv_status pagedkv_cache_sequence(pagedkv_cache* cache, const int64_t* tokens, int64_t count,
                                      const pagedkv_lookup_options* options,
                                      pagedkv_sequence** sequence) {
  return create(__func__, sequence, [&] {
    const LookupOptions lookup = to_lookup_options(options);
    return unwrap(cache).sequence(array(tokens, count, "tokens"), lookup);
  });
}

pagedkv_status pagedkv_cache_match(const pagedkv_cache* cache, const int64_t* tokens, int64_t count,
                                   const pagedkv_lookup_options* options, int64_t* length) {
  return guard(__func__, [&] {
    const LookupOptions lookup = to_lookup_options(options);
    required(length, "length") = unwrap(cache).match(array(tokens, count, "tokens"), lookup);
  });
}

pagedkv_status pagedkv_cache_prefetch(pagedkv_cache* cache, const int64_t* tokens, int64_t count,
                                      const pagedkv_lookup_options* options,
                                      pagedkv_prefetch** prefetch) {
  return create(__func__, prefetch, [&] {
    const LookupOptions lookup = to_lookup_options(options);
    return unwrap(cache).prefetch(array(tokens, count, "tokens"), lookup);
  });
}

pagedkv_status pagedkv_prefetch_done(const pagedkv_prefetch* prefetch, int32_t* done) {
  return guard(__func__,
               [&] { required(done, "done") = required(prefetch, "prefetch").prefetch.done(); });
}

pagedkv_status pagedkv_prefetch_wait(const pagedkv_prefetch* prefetch) {
  return guard(__func__, [&] { required(prefetch, "prefetch").prefetch.wait(); });
}

void pagedkv_prefetch_destroy(pagedkv_prefetch* prefetch) { delete prefetch; }

pagedkv_status pagedkv_cache_load(pagedkv_cache* cache, const char* path,
                                  pagedkv_sequence** sequence) {
  return create(__func__, sequence, [&] { return unwrap(cache).load(text(path, "path")); });
}

pagedkv_status pagedkv_cache_flush(pagedkv_cache* cache) {
  return guard(__func__, [&] { unwrap(cache).flush(); });
}

pagedkv_status pagedkv_cache_last_store_error(const pagedkv_cache* cache, const char** message) {
  thread_local std::optional<std::string> text;
  return guard(__func__, [&] {
    const char*& result = required(message, "message");
    text = unwrap(cache).last_store_error();
    result = text ? text->c_str() : nullptr;
  });
}

pagedkv_status pagedkv_cache_step(pagedkv_cache* cache, const pagedkv_append* batch, int64_t count,
                                  const pagedkv_step_options* options, pagedkv_step** step) {
  return create(__func__, step, [&] {
    return unwrap(cache).step(Appends(batch, count).all(), to_step_options(options));
  });
}

pagedkv_status pagedkv_cache_fits(const pagedkv_cache* cache, const pagedkv_append* batch,
                                  int64_t count, const pagedkv_step_options* options,
                                  int32_t* fits) {
  return guard(__func__, [&] {
    const Appends appends(batch, count);
    required(fits, "fits") = unwrap(cache).fits(appends.all(), to_step_options(options));
  });
}

pagedkv_status pagedkv_cache_drop_cached(pagedkv_cache* cache) {
  return guard(__func__, [&] { unwrap(cache).drop_cached(); });
}

pagedkv_status pagedkv_cache_stats(const pagedkv_cache* cache, pagedkv_stats* stats) {
  return guard(__func__, [&] {
    const Stats now = unwrap(cache).stats();
    write({.struct_size = 0,
           .page_size = now.page_size,
           .used_bytes = now.used_bytes,
           .cached_bytes = now.cached_bytes,
           .free_bytes = now.free_bytes,
           .spilled_bytes = now.spilled_bytes,
           .lookup_tokens = now.lookup_tokens,
           .hit_tokens = now.hit_tokens,
           .evicted_pages = now.evicted_pages,
           .store_errors = now.store_errors},
          stats, "stats");
  });
}

pagedkv_status pagedkv_cache_page_count(const pagedkv_cache* cache, int64_t* count) {
  return guard(__func__, [&] { required(count, "count") = unwrap(cache).page_count(); });
}

// Random histories against the model. The seed and the step in a failure replay it.
#include <algorithm>
#include <list>
#include <map>
#include <set>
#include <string>
#include <utility>

#include "cache/setups.h"
#include "records/fixtures.h"

namespace pagedkv::test {
namespace {

using Tokens = std::vector<Token>;

constexpr size_t kMostSequences = 7;

/// How often each path was taken.
using Counters = std::map<std::string, int64_t>;

int64_t common_length(const Tokens& a, const Tokens& b) {
  return std::ranges::mismatch(a, b).in1 - a.begin();
}

/// The part of the first `length` of `tokens` that cuts no image in two.
int64_t before_cut_image(const Tokens& tokens, int64_t length) {
  for (const Range range : images_in(tokens)) {
    if (range.start < length && length < range.stop) return range.start;
  }
  return length;
}

class Walk {
 public:
  /// A `simple` walk is for full layers of one kind. It hides no keys, so it knows more about pages
  /// and hits.
  Walk(const CacheOptions& options, bool simple, uint64_t seed, Counters& counters)
      : harness_(options), simple_(simple), random_(seed), counters_(counters) {}

  void run(int64_t steps) {
    const int64_t total = cache().stats().free_bytes;
    const int64_t capacity = longest_first_step();
    for (int i = 0; i < steps && !testing::Test::HasFailure(); ++i) {
      SCOPED_TRACE(testing::Message() << "step " << i);
      act();
      check_after("the whole action");
      const Stats stats = cache().stats();
      EXPECT_EQ(stats.used_bytes + stats.cached_bytes + stats.free_bytes, total);
      EXPECT_GE(std::min({stats.used_bytes, stats.cached_bytes, stats.free_bytes}), 0);
      EXPECT_LE(stats.spilled_bytes, spill_size());
      if (stats.spilled_bytes > 0) ++counters_["spilled"];
      if (!live_.empty()) inspect(any());
    }
    open_.clear();
    for (const Live& live : live_) harness_.check(live.twin);
    live_.clear();
    counters_["evicted"] += cache().stats().evicted_pages;
    EXPECT_EQ(longest_first_step(), capacity);
    expect_nothing_held(cache());
  }

 private:
  struct Live {
    Twin twin;
    std::string scope;
    Tokens planned{};  ///< The prompt that it follows as far as it goes.
    /// Its history has a slide, a keep, or a rewind to the start of a chunk whose earlier keys were
    /// gone. Its pages may then have gaps.
    bool hid_keys = false;
    std::set<int64_t> offered_states{};  ///< The lengths at which its states went to the index.
  };
  /// A loaded page of `layer` that has nothing before `position`. After an eviction the index may
  /// name it in place of a whole page for the same tokens, and hits that need the rest then fail.
  struct PartialPage {
    std::string scope;
    Tokens tokens;
    int64_t layer = 0;
    int64_t position = 0;
  };
  struct Open {
    Forward forward;
    std::vector<Live*> members;
    Batch batch;
  };

  Cache& cache() { return harness_.cache(); }
  /// For the operations that do not go through the harness, which checks after its own.
  void check_after(const char* operation) const { harness_.invariants().expect_after(operation); }
  [[nodiscard]] bool has_states() const { return !harness_.options().states.empty(); }
  [[nodiscard]] int64_t spill_size() const {
    return harness_.options().spill ? harness_.options().spill->size : 0;
  }

  template <class Container>
  auto pick(Container& from) {
    return std::next(from.begin(), random_.between(0, std::ssize(from) - 1));
  }
  Live& any() { return *pick(live_); }

  [[nodiscard]] bool busy(const Live& live) const {
    return std::ranges::any_of(
        open_, [&](const Open& open) { return std::ranges::count(open.members, &live) > 0; });
  }

  int64_t longest_first_step() {
    Twin twin = harness_.sequence();
    int64_t count = 0;
    for (int64_t bit = 1 << 20; bit > 0; bit /= 2) {
      if (harness_.fits({{&twin, count + bit}})) count += bit;
    }
    return count;
  }

  void act() {
    const int64_t choice = random_.between(0, 99);
    if (live_.empty() || choice < 12) return look_up();
    if (choice < 14) return save_and_load(any());
    if (choice < 58) return begin_step();
    if (choice < 66) return open_.empty() ? begin_step() : finish(pick(open_));
    if (choice < 76) return rewind(any(), /*as_fork=*/true);
    if (choice < 77) return drop_cached();
    Live& live = any();
    if (busy(live)) return;
    if (choice < 87) return rewind(live, /*as_fork=*/false);
    if (choice < 94 || simple_) return close(live);
    live.hid_keys |= choice < 97 || !has_states();
    if (choice < 97) return slide(live.twin);
    keep(live.twin);
  }

  void inspect(const Live& live) {
    harness_.check(live.twin);
    const int64_t at = random_.between(0, live.twin.length());
    EXPECT_EQ(live.twin.real.rewind_point(at), live.twin.model.rewind_point(at)) << "at " << at;
  }

  void drop_cached() {
    const int64_t used = cache().stats().used_bytes;
    cache().drop_cached();
    check_after("drop_cached");
    EXPECT_EQ(cache().stats().cached_bytes, 0);
    EXPECT_EQ(cache().stats().used_bytes, used);
    surely_cached_from_ = offered_.size();
  }

  void close(const Live& live) {
    live_.remove_if([&](const Live& other) { return &other == &live; });
    check_after("close");
  }

  void add(Live live) {
    live_.push_back(std::move(live));
    inspect(live_.back());
    while (live_.size() > kMostSequences && !busy(live_.front())) close(live_.front());
  }

  /// Few ids, so that histories often meet again by chance.
  Token any_id() { return random_.between(0, 2); }

  void note_partial_pages(const Live& loaded) {
    const ModelSequence& model = loaded.twin.model;
    for (int64_t layer = 0; layer < std::ssize(harness_.options().layers); ++layer) {
      for (int64_t at = 1; at < model.length(); ++at) {
        if (at % harness_.options().page_size == 0) continue;
        if (model.holds(layer, at) && !model.holds(layer, at - 1)) {
          partial_pages_.push_back({loaded.scope, model.tokens(), layer, at});
        }
      }
    }
  }

  /// The longest hit of at most `longest` that the cache must give because `live` holds its pages.
  [[nodiscard]] int64_t hit_held_by(const Live& live, int64_t longest) const {
    const ModelSequence& model = live.twin.model;
    const Tokens tokens = model.tokens();
    const auto held = [&](int64_t length) {
      const auto in_the_way = [&](const PartialPage& page) {
        const int64_t start = page.position - page.position % harness_.options().page_size;
        return page.scope == live.scope && model.first_in_hit(page.layer, length) < page.position &&
               start < length && start < common_length(tokens, page.tokens);
      };
      return model.holds_hit(length) && std::ranges::none_of(partial_pages_, in_the_way) &&
             (!has_states() || live.offered_states.contains(length));
    };
    int64_t length = live.hid_keys ? 0 : longest;
    while (length > 0 && !held(length)) --length;
    return length;
  }

  void look_up() {
    const std::string scope = random_.one_in(5) ? "other" : "";
    Tokens prompt;
    if (!offered_.empty()) {
      const auto back = std::min(std::ssize(offered_), random_.between(1, 12));
      prompt = (offered_.end() - back)->second;
      if (random_.one_in(2)) prompt.resize(random_.between(0, std::ssize(prompt)));
    }
    for (int64_t i = random_.between(0, 6); i > 0; --i) prompt.push_back(any_id());
    if (random_.one_in(3)) prompt.push_back(kImageEnd);  // It may finish an image in a new way.
    LookupOptions options{scope};
    if (random_.one_in(6)) options.limit = random_.between(0, 20);
    const int64_t cap =
        std::min(std::max<int64_t>(std::ssize(prompt) - 1, 0), options.limit.value_or(1000));

    int64_t most = 0;
    int64_t least = 0;
    for (size_t i = 0; i < offered_.size(); ++i) {
      if (offered_[i].first != scope) continue;
      const Tokens& known = offered_[i].second;
      const int64_t common = std::min(common_length(prompt, known), cap);
      const int64_t usable = before_cut_image(known, common);
      if (usable < common) ++counters_["shared part of an image"];
      most = std::max(most, usable);
      if (i >= surely_cached_from_ && cache().stats().evicted_pages == 0)
        least = std::max(least, usable);
    }
    // With windows or states, tokens that were offered need not be usable, even if none was
    // evicted.
    if (!simple_) least = 0;
    for (const Live& live : live_) {
      if (live.scope != scope) continue;
      const int64_t common = common_length(prompt, live.twin.model.tokens());
      least = std::max(least, hit_held_by(live, std::min(common, cap)));
    }
    Twin twin = harness_.sequence(prompt, options);
    EXPECT_LE(twin.length(), most);
    EXPECT_GE(twin.length(), least);
    if (least > 0) ++counters_["required a hit"];
    if (!images_in(twin.model.tokens()).empty()) ++counters_["hit an image"];
    ++counters_[twin.length() > 0 ? "hit" : "miss"];
    const int64_t length = twin.length();
    add({std::move(twin), scope, prompt, false, {length}});
  }

  /// Whether going on from `at` starts a page in its middle.
  [[nodiscard]] bool leaves_gap(const ModelSequence& model, int64_t at) const {
    if (at % harness_.options().page_size == 0) return false;
    for (int64_t layer = 0; layer < std::ssize(harness_.options().layers); ++layer) {
      if (!model.holds(layer, at - 1)) return true;
    }
    return false;
  }

  void rewind(Live& live, bool as_fork) {
    Twin& twin = live.twin;
    const int64_t back = random_.between(0, random_.one_in(3) ? twin.length() : 3);
    int64_t at = std::max<int64_t>(twin.length() - back, 0);
    if (twin.model.rewind_point(at) != at) {
      const auto before = figures(cache());
      EXPECT_THROW(as_fork ? (void)twin.fork(at) : twin.truncate(at), CannotRewind);
      EXPECT_EQ(figures(cache()), before);
      ++counters_["cannot rewind"];
      if (!random_.one_in(3)) return;
      at = twin.model.rewind_point(at);
    }
    if (0 < at && at < twin.length()) ++counters_["rewound"];
    std::set<int64_t> offered(live.offered_states.begin(), live.offered_states.upper_bound(at));
    const bool hid_keys = live.hid_keys || leaves_gap(twin.model, at);
    if (as_fork) return add({twin.fork(at), live.scope, live.planned, hid_keys, offered});
    live.hid_keys = hid_keys;
    twin.truncate(at);
    live.offered_states = std::move(offered);
    inspect(live);
  }

  /// Loads the record here, and into a cache of another page size that is empty.
  void save_and_load(const Live& live) {
    const Twin& twin = live.twin;
    twin.real.save(scratch_ / "record");
    check_after("save");
    CacheOptions options = harness_.options();
    options.page_size = random_.between(1, 40);
    options.memory = 16 * kMiB;
    options.spill.reset();
    Harness other(options);
    expect_intact(other, {other.cache().load(scratch_ / "record"), twin.model, twin.scope_seed});
    const auto before = figures(cache());
    try {
      Twin loaded{cache().load(scratch_ / "record"), twin.model, twin.scope_seed};
      check_after("load");
      note_partial_pages(live);
      add({std::move(loaded), live.scope, live.planned, live.hid_keys, {twin.length()}});
      ++counters_["loaded"];
    } catch (const OutOfPages&) {
      EXPECT_EQ(figures(cache()), before);
    }
  }

  void slide(Twin& twin) {
    const int64_t window = random_.between(1, random_.one_in(3) ? 24 : 8);
    const int64_t sinks = random_.between(0, std::min<int64_t>(window - 1, 6));
    if (twin.model.can_slide(window, sinks)) {
      twin.slide(window, sinks);
      ++counters_["slid"];
    } else {
      EXPECT_THROW(twin.real.slide(window, sinks), InvalidArgument);
    }
    harness_.check(twin);
  }

  void keep(Twin& twin) {
    std::vector<Range> ranges;
    for (int64_t start = random_.between(0, 2); start < twin.length();) {
      ranges.push_back({start, std::min(twin.length(), start + random_.between(1, 9))});
      start = ranges.back().stop + random_.between(0, 9);
    }
    if (!has_states()) {
      twin.keep(ranges);
      ++counters_["kept"];
    } else {
      EXPECT_THROW(twin.real.keep(ranges), InvalidArgument);
    }
    harness_.check(twin);
  }

  /// Makes bidirectional ranges of the planned images and of some new ones.
  void add_images(Chunk& chunk) {
    if (chunk.tokens.empty()) {
      const int64_t start = random_.between(0, chunk.count);
      chunk.bidirectional = {{start, random_.between(start, chunk.count)}};
      return;
    }
    const int64_t count = std::ssize(chunk.tokens);
    for (int64_t i = 0; i < 2 && count > 1 && random_.one_in(4); ++i) {
      const int64_t start = random_.between(0, count - 2);
      chunk.tokens[start] = kImageStart;
      chunk.tokens[random_.between(start + 1, count - 1)] = kImageEnd;
    }
    chunk.bidirectional = images_in(chunk.tokens);
  }

  Chunk any_chunk(Live& live, bool can_branch) {
    const int64_t count = random_.one_in(3) ? 1 : random_.between(1, random_.one_in(6) ? 24 : 7);
    Chunk chunk{.twin = &live.twin};
    if (random_.one_in(10)) chunk.count = count;
    for (int64_t i = 0; chunk.count == 0 && i < count; ++i) {
      const int64_t position = live.twin.length() + i;
      chunk.tokens.push_back(position < std::ssize(live.planned) ? live.planned[position]
                                                                 : any_id());
    }
    if (random_.one_in(20)) chunk.accept = Indexes{};
    const bool partial = can_branch && random_.one_in(3);
    const bool tree = partial && !random_.one_in(3);
    if (!tree) add_images(chunk);
    // An image that does not end in this step is no range, so it must not have the ids of one.
    const int64_t causal_from =
        chunk.bidirectional.empty() || chunk.tokens.empty() ? 0 : chunk.bidirectional.back().stop;
    std::replace(chunk.tokens.begin() + causal_from, chunk.tokens.end(), kImageStart, Token{0});
    if (!partial) return chunk;

    for (int64_t i = 0; tree && i < count; ++i) {
      chunk.parents.push_back(random_.between(std::max<int64_t>(i - 3, -1), i - 1));
    }
    Indexes path;
    for (int64_t i = random_.between(-1, count - 1); i >= 0; i = tree ? chunk.parents[i] : i - 1) {
      path.insert(path.begin(), i);
    }
    for (const Range range : chunk.bidirectional) {
      if (range.start < std::ssize(path) && std::ssize(path) < range.stop) path.resize(range.start);
    }
    if (path != iota(std::ssize(path))) ++counters_["accepted a branch"];
    chunk.accept = path;
    return chunk;
  }

  /// Whether the batch has room even if each sequence must copy its last page.
  bool surely_fits(const Batch& batch) {
    int64_t pages = 0;
    for (const Chunk& chunk : batch) {
      const int64_t count = std::max(chunk.count, std::ssize(chunk.tokens));
      pages += (chunk.twin->length() % kPageSize + count + kPageSize - 1) / kPageSize;
    }
    const Stats stats = cache().stats();
    return pages * kPageBytes <=
           stats.free_bytes + stats.cached_bytes + spill_size() - stats.spilled_bytes;
  }

  void begin_step() {
    const StepOptions options{.per_token = has_states() && random_.one_in(2)};
    std::vector<Live*> members;
    Batch batch;
    for (int64_t i = random_.between(1, 4); i > 0; --i) {
      Live& live = any();
      if (busy(live) || std::ranges::count(members, &live) > 0) continue;
      members.push_back(&live);
      batch.push_back(any_chunk(live, options.per_token || !has_states()));
    }
    if (batch.empty()) return;
    Scoring& scoring = harness_.calls().scoring;
    scoring = {.causal = random_.one_in(5)};
    if (random_.one_in(5)) scoring.alibi_slopes = {0.5, 0.125, 0.25};

    const auto before = figures(cache());
    const bool fits = harness_.fits(batch, options);
    EXPECT_EQ(figures(cache()), before);
    if (!fits) {
      EXPECT_FALSE(simple_ && surely_fits(batch));
      EXPECT_THROW((void)harness_.begin(batch, options), OutOfPages);
      EXPECT_EQ(figures(cache()), before);
      ++counters_["out of pages"];
      if (random_.one_in(2)) close(*members.front());
      return;
    }
    const int64_t spilled = cache().stats().spilled_bytes;
    open_.push_back({harness_.begin(batch, options), members, batch});
    if (const Stats stats = cache().stats(); simple_ && stats.spilled_bytes > spilled) {
      EXPECT_EQ(stats.free_bytes + stats.cached_bytes, 0) << "spilled with room in memory";
    }
    // Some steps stay open while other things happen, before their writes or after them.
    if (random_.one_in(3)) open_.back().forward.compute();
    if (open_.size() > 2 || !random_.one_in(5)) finish(std::prev(open_.end()));
  }

  void finish(std::list<Open>::iterator open) {
    if (random_.one_in(8)) {
      ++counters_["aborted"];
    } else {
      open->forward.compute();
      open->forward.commit();
      for (size_t i = 0; i < open->batch.size(); ++i) {
        const Chunk& chunk = open->batch[i];
        const bool offers_states = chunk.tokens.size() > 1 && chunk.accept != Indexes{};
        if (offers_states) open->members[i]->offered_states.insert(chunk.twin->length());
      }
      for (const Live* live : open->members) {
        Tokens tokens = live->twin.model.tokens();
        if (!tokens.empty()) offered_.emplace_back(live->scope, std::move(tokens));
      }
    }
    const std::vector<Live*> members = open->members;
    open_.erase(open);
    check_after("the end of a step");
    for (const Live* live : members) inspect(*live);
  }

  Scratch scratch_;
  Harness harness_;
  bool simple_;
  Random random_;
  Counters& counters_;
  std::list<Live> live_;
  std::list<Open> open_;
  std::vector<PartialPage> partial_pages_;
  std::vector<std::pair<std::string, Tokens>> offered_;  ///< With their scopes, oldest first.
  size_t surely_cached_from_ = 0;                        ///< Unless something was evicted.
};

/// Walks once with each seed, and requires that each of `paths` was taken many times.
void walk(const std::vector<CacheOptions>& caches, bool simple,
          const std::vector<std::string>& paths) {
  // `--gtest_shuffle --gtest_repeat=N` explores further seeds.
  const uint64_t base =
      GTEST_FLAG_GET(shuffle) ? testing::UnitTest::GetInstance()->random_seed() : 0;
  Counters counters;
  for (size_t i = 0; i < caches.size(); ++i) {
    SCOPED_TRACE(testing::Message() << "seed " << base << ", cache " << i);
    Walk(caches[i], simple, mix(base, i), counters).run(repeats(1500, 100));
    if (testing::Test::HasFailure()) return;
  }
  const int64_t often = repeats(20, 1);
  for (const std::string& path : paths) EXPECT_GE(counters[path], often) << path;
  for (const char* path :
       {"hit", "required a hit", "miss", "rewound", "aborted", "accepted a branch", "evicted",
        "out of pages", "loaded", "hit an image", "shared part of an image"}) {
    EXPECT_GE(counters[path], often) << path;
  }
}

std::vector<CacheOptions> tiny_mixed_pools(bool with_states) {
  std::vector<CacheOptions> caches;
  for (const auto& [rewind, page_size] : {std::pair{0, 4}, {3, 4}, {1, 1}, {9, 3}, {2, 16}}) {
    caches.push_back(mixed(with_states, rewind, page_size));
    caches.back().memory = page_size == 16 ? 40'000 : 24'000;
  }
  return caches;
}

TEST(RandomHistories, OfFullLayers) {
  walk({plain(6), plain(12), plain(20), plain(32), plain(100'000)}, true, {});
}

TEST(RandomHistories, OfFullLayersWithHiddenKeys) {
  CacheOptions rewinding = plain(20);
  rewinding.rewind = 4;
  walk({plain(8), plain(24), plain(64), plain(100), rewinding}, false,
       {"slid", "kept", "cannot rewind"});
}

TEST(RandomHistories, OfEveryKindOfAttention) {
  walk(tiny_mixed_pools(false), false, {"slid", "kept", "cannot rewind"});
}

TEST(RandomHistories, OfChunkedLayers) {
  // With no window beside them, a sequence can go back to the start of any chunk.
  Layer ranked = chunked_layer(14, 5);
  ranked.format = Format::kFloat32;
  ranked.rope = Rope{.theta = 100, .by_rank = true};
  walk({{.layers = {chunked_layer(8), small_layer()}, .memory = 6'000, .page_size = 4},
        {.layers = {chunked_layer(7), ranked}, .memory = 9'000, .page_size = 4, .rewind = 3},
        {.layers = {chunked_layer(1), chunked_layer(3)}, .memory = 6'000, .page_size = 8}},
       false, {"slid", "kept", "cannot rewind"});
}

TEST(RandomHistories, OfStatesAlone) {
  std::vector<CacheOptions> caches = {states_only(0), states_only(4)};
  for (CacheOptions& options : caches) options.memory = 3'000;
  walk(caches, false, {"cannot rewind"});
}

TEST(RandomHistories, OfEveryKindOfLayerInEveryFormat) {
  std::vector<CacheOptions> caches;
  for (size_t first = 0; first < kFormats.size(); ++first) {
    CacheOptions options = tiny_mixed_pools(first % 3 == 0)[first % 5];
    for (size_t i = 0; i < options.layers.size(); ++i) {
      Layer& layer = options.layers[i];
      const size_t turn = first + layer.shares.value_or(i);
      layer.format = kFormats[turn % kFormats.size()];
      layer.value_format = layer.latent ? layer.format : kFormats[(turn + 1) % kFormats.size()];
      if (has_float8_codes(layer.format)) layer.key_scale = 0.01F;
    }
    caches.push_back(options);
  }
  walk(caches, false, {"slid", "kept", "cannot rewind"});
}

TEST(RandomHistories, OfIntegerLayersThatFillWholeVectors) {
  std::vector<CacheOptions> caches;
  for (const Format format : {Format::kInt8, Format::kInt4}) {
    caches.push_back({.layers = {{2, 1, 32, format}}, .memory = 20'000, .page_size = 32});
  }
  walk(caches, false, {"slid", "kept"});
}

TEST(RandomHistories, OfEveryKindOfLayer) {
  walk(tiny_mixed_pools(true), false, {"slid", "cannot rewind"});
}

/// Moves two thirds of each cache's memory to a file.
std::vector<CacheOptions> spilling(std::vector<CacheOptions> caches) {
  for (CacheOptions& options : caches) {
    options.spill = {testing::TempDir(), options.memory / 3 * 2};
    options.memory /= 3;
  }
  return caches;
}

TEST(RandomHistories, OfFullLayersThatSpill) {
  walk(spilling({plain(6), plain(12), plain(21), plain(33)}), true, {"spilled"});
}

TEST(RandomHistories, OfEveryKindOfLayerThatSpills) {
  std::vector<CacheOptions> caches = tiny_mixed_pools(true);
  caches.back().memory *= 2;  // A third of it must hold a page of each kind.
  walk(spilling(caches), false, {"spilled", "slid", "cannot rewind"});
}

}  // namespace
}  // namespace pagedkv::test

// Caches that share stores. The harness checks the values of every hit.
#include <sys/wait.h>

#include <atomic>
#include <cerrno>
#include <future>
#include <list>
#include <set>
#include <stdexcept>
#include <thread>

#include "cache/setups.h"
#include "platform/file_calls.h"
#include "records/fixtures.h"

namespace pagedkv::test {
namespace {

class Tiers : public testing::Test {
 protected:
  [[nodiscard]] CacheOptions stored(CacheOptions options) const {
    options.model_id = "model";
    options.stores = {store};
    return options;
  }

  /// Computes `prompt` in a new cache, which writes it as it ends. Returns the hit.
  int64_t serve(const CacheOptions& options, const std::vector<Token>& prompt) {
    Harness harness(stored(options));
    Twin twin = harness.sequence(prompt);
    const int64_t hit = twin.length();
    harness.fill({with_images(twin, {prompt.begin() + hit, prompt.end()})});
    expect_intact(harness, twin);
    harness.cache().flush();
    errors = harness.cache().stats().store_errors;
    return hit;
  }

  /// The hit in a new cache.
  int64_t look(const CacheOptions& options, const std::vector<Token>& prompt,
               const LookupOptions& lookup = {}) {
    Harness harness(stored(options));
    const Twin twin = harness.sequence(prompt, lookup);
    harness.check(twin);
    errors = harness.cache().stats().store_errors;
    return twin.length();
  }

  const std::shared_ptr<MemoryStore> store = std::make_shared<MemoryStore>();
  int64_t errors = 0;  ///< Of the latest of those caches.
};

TEST_F(Tiers, GiveEveryKindOfLayerBackUnderAnyPageSize) {
  for (const bool with_states : {false, true}) {
    EXPECT_EQ(serve(mixed(with_states, 2), iota(150)), 0);
    int64_t length = 150;
    for (const int64_t page_size : {1, 3, 32, 100}) {
      EXPECT_EQ(serve(mixed(with_states, 2, page_size), iota(length + 21)), length);
      EXPECT_EQ(errors, 0);
      length += 21;
    }
  }
}

TEST_F(Tiers, HitUpToTheLimitOrTheBlockWherePromptsPart) {
  serve(plain(), iota(150));
  EXPECT_EQ(look(plain(), iota(150)), 149);
  EXPECT_EQ(look(plain(), iota(150), {.limit = 70}), 70);
  EXPECT_EQ(look(plain(), iota(128)), 127);
  EXPECT_EQ(look(plain(), join(iota(140), iota(20))), 128);
  EXPECT_EQ(look(plain(), join({-1}, iota(149, 1))), 0);
  EXPECT_EQ(look(plain(), iota(150), {"adapter"}), 0);
}

TEST_F(Tiers, NeverHitPastTheFirstDifference) {
  serve(plain(), iota(192));
  for (const int64_t at : {0, 63, 64, 127, 150}) {
    std::vector<Token> high_bits = iota(193);
    high_bits[at] += int64_t{1} << 40;
    std::vector<Token> swapped = iota(193);
    std::swap(swapped[at], swapped[at + 1]);
    EXPECT_EQ(look(plain(), high_bits), at / 64 * 64);
    EXPECT_EQ(look(plain(), swapped), at / 64 * 64);
  }
  EXPECT_EQ(look(plain(), iota(129, 64)), 0);
  EXPECT_EQ(look(plain(), iota(193)), 192);
}

TEST_F(Tiers, GiveStatesWithoutLayersBack) {
  EXPECT_EQ(serve(states_only(), iota(150)), 0);
  EXPECT_EQ(serve(states_only(), iota(170)), 150);
  EXPECT_EQ(look(states_only(), iota(171)), 170);
  EXPECT_EQ(look(states_only(), iota(170)), 150);
  EXPECT_EQ(look(states_only(), iota(150)), 0);
  EXPECT_EQ(errors, 0);
}

/// Bidirectional ranges at [10, 142) and [150, 172), and 30 more tokens.
std::vector<Token> two_images(Token last_of_first = 0) {
  const auto first = join(iota(10), image(join(iota(129), {last_of_first})));
  return join(join(first, iota(8)), join(image(iota(20)), iota(30)));
}

TEST_F(Tiers, GiveBidirectionalRangesBackUnderAnyPageSize) {
  for (const bool with_states : {false, true}) {
    std::vector<Token> prompt = two_images();
    EXPECT_EQ(serve(mixed(with_states, 2), prompt), 0);
    for (const int64_t page_size : {3, 100}) {
      const int64_t length = std::ssize(prompt);
      prompt = join(prompt, join(image(iota(20)), {1}));
      EXPECT_EQ(serve(mixed(with_states, 2, page_size), prompt), length);
      EXPECT_EQ(errors, 0);
    }
  }
}

TEST_F(Tiers, NeverHitInsideABidirectionalRange) {
  serve(plain(), two_images());
  for (const auto& [limit, hit] :
       {std::pair{64, 10}, {128, 10}, {141, 10}, {142, 142}, {171, 150}, {172, 172}}) {
    EXPECT_EQ(look(plain(), two_images(), {.limit = limit}), hit) << limit;
  }
  Harness harness(stored(plain()));
  const Twin twin = harness.sequence(two_images());
  EXPECT_EQ(twin.length(), 201);
  EXPECT_EQ(twin.real.rewind_point(171), 150);
  EXPECT_EQ(twin.real.rewind_point(141), 10);
}

TEST_F(Tiers, KeepRangesThatBeginAlikeApart) {
  serve(plain(), two_images(1));
  EXPECT_EQ(serve(plain(), two_images(2)), 10);
  EXPECT_EQ(look(plain(), two_images(1)), 201);
  EXPECT_EQ(look(plain(), two_images(2)), 201);
}

TEST_F(Tiers, ExtendAHitThatHoldsARangeAlready) {
  const std::vector<Token> prompt = two_images();
  Harness harness(stored(plain()));
  const Twin start = harness.prefill({prompt.begin(), prompt.begin() + 145});
  harness.cache().flush();
  EXPECT_EQ(serve(plain(), prompt), 145);
  const Twin twin = harness.sequence(prompt);
  EXPECT_EQ(twin.length(), 201);
  harness.check(twin);
}

TEST_F(Tiers, LoseOnlyTheHitWithAnyRecordOfAPromptWithRanges) {
  serve(plain(), two_images());
  MemoryStore::Entries whole;
  store->edit([&](MemoryStore::Entries& entries) { whole = entries; });
  std::set<int64_t> hits;
  for (const auto& [key, value] : whole) {
    store->edit([&, &lost = key](MemoryStore::Entries& entries) {
      entries = whole;
      entries.erase(lost);
    });
    hits.insert(look(plain(), two_images()));
  }
  EXPECT_EQ(hits, (std::set<int64_t>{10, 150, 192, 201}));
}

TEST_F(Tiers, TellImagesApartByTheirIds) {
  const auto with_image = [](uint64_t digest) {
    return join(join(iota(70), std::vector<Token>(64, static_cast<Token>(digest))), iota(70));
  };
  EXPECT_EQ(serve(plain(), with_image(0xfeed0000c0ffee01U)), 0);
  EXPECT_EQ(serve(plain(), with_image(0x7eed0000c0ffee01U)), 64);
  EXPECT_EQ(look(plain(), with_image(0xfeed0000c0ffee01U)), 203);
}

TEST_F(Tiers, HitOnlyWhereTheStatesWereKept) {
  serve(recurrent(), iota(70));
  serve(recurrent(), iota(200));
  EXPECT_EQ(look(recurrent(), iota(201)), 200);
  EXPECT_EQ(look(recurrent(), iota(200)), 70);
  EXPECT_EQ(look(recurrent(), iota(70)), 0);
  CacheOptions only_states = recurrent();
  only_states.layers.clear();
  serve(only_states, iota(128));
  EXPECT_EQ(look(only_states, iota(300)), 128);
}

TEST_F(Tiers, GetDecodedTokensAtAFlushOrAClose) {
  Harness harness(stored(mixed(true)));
  Twin twin = harness.sequence();
  const auto decode_to = [&](int64_t length) {
    while (twin.length() < length) harness.fill({{.twin = &twin, .tokens = {twin.length()}}});
  };
  decode_to(70);
  harness.cache().flush();
  EXPECT_EQ(store->puts, 2 * 4 + 2);  // Two blocks of four groups, the states and their marker.
  EXPECT_EQ(look(mixed(true), iota(200)), 70);
  decode_to(131);
  twin.real.close();
  harness.cache().flush();
  EXPECT_EQ(look(mixed(true), iota(200)), 131);
}

TEST_F(Tiers, NeverGetTokensThatWereAbortedOrComputedWithHiddenKeys) {
  {
    Harness harness(stored(plain()));
    Twin twin = harness.sequence();
    harness.begin({{.twin = &twin, .tokens = iota(100, 500)}}).write(0);
    twin.slide(70);
    harness.fill({{.twin = &twin, .tokens = iota(140)}});
  }
  EXPECT_EQ(look(plain(), iota(101, 500)), 0);
  EXPECT_EQ(look(plain(), iota(141)), 70);
}

TEST_F(Tiers, WriteNothingAgainForAPromptThatTheyGave) {
  for (const int64_t length : {128, 150}) {
    serve(plain(), iota(length));
    const int64_t puts = store->puts;
    EXPECT_EQ(serve(plain(), iota(length)), length - 1);
    EXPECT_EQ(store->puts, puts);
  }
}

TEST_F(Tiers, ShrinkAHitToTheMemoryThatIsLeft) {
  serve(plain(), iota(150));
  Harness harness(stored(plain(25)));
  const Twin other = harness.filled(12);
  const Twin twin = harness.sequence(iota(150));
  EXPECT_EQ(twin.length(), 88);
  EXPECT_EQ(harness.sequence(iota(150)).length(), 88);
  harness.check(twin);
  harness.check(other);
}

TEST_F(Tiers, FetchOnlyWhatMemoryAndTheWindowsLeave) {
  serve(windowed(8), iota(260));
  Harness harness(stored(windowed(8)));
  const Twin front = harness.sequence(iota(260), {.limit = 130});
  harness.cache().flush();
  int64_t damaged = 0;
  store->edit([&](MemoryStore::Entries& entries) {
    for (auto& [key, value] : entries) {
      const std::string_view text(reinterpret_cast<const char*>(value.data()), value.size());
      const auto ends_at = [&](const std::string& stop) {
        return text.find(R"("length":")" + stop + '"') != std::string::npos;
      };
      const bool of_window = text.find("layers.1.keys") != std::string::npos;
      if (!ends_at("64") && !ends_at("128") && !(of_window && ends_at("192"))) continue;
      value.clear();
      ++damaged;
    }
  });
  EXPECT_EQ(damaged, 5);
  const Twin twin = harness.sequence(iota(261));
  EXPECT_EQ(twin.length(), 260);
  harness.check(twin);
  EXPECT_EQ(harness.cache().stats().store_errors, 0);
}

TEST_F(Tiers, CountDamageAsAMissAndStoreThePromptAgain) {
  using Entries = MemoryStore::Entries;
  const std::vector<std::function<void(Entries::value_type&, Entries&)>> damages = {
      [](auto& entry, auto&) { entry.second.clear(); },
      [](auto& entry, auto&) { entry.second.pop_back(); },
      [](auto& entry, auto&) { entry.second.back() ^= std::byte{1}; },
      [](auto& entry, auto& all) {  // An intact record under the wrong key.
        entry.second = (&entry == &*all.begin() ? *all.rbegin() : *all.begin()).second;
      }};
  serve(plain(), iota(200));
  for (const auto& damage : damages) {
    std::multiset<int64_t> hits;
    for (int victim = 0; victim < 4; ++victim) {
      store->edit([&](Entries& all) { damage(*std::next(all.begin(), victim), all); });
      hits.insert(serve(plain(), iota(200)));
      EXPECT_EQ(errors, 1);
      EXPECT_EQ(look(plain(), iota(201)), 200);
    }
    EXPECT_EQ(hits, (std::multiset<int64_t>{0, 64, 128, 192}));
  }
}

TEST_F(Tiers, TakeFromTheNextStoreAndFillTheFirst) {
  serve(plain(), iota(128));
  const auto first = std::make_shared<MemoryStore>();
  CacheOptions options = stored(plain());
  options.stores = {first, store};
  EXPECT_EQ(Cache(options).sequence(iota(129)).length(), 128);
  EXPECT_EQ(first->puts, 2);
  first->edit([](MemoryStore::Entries& entries) { entries.begin()->second.resize(9); });
  EXPECT_EQ(Cache(options).sequence(iota(129)).length(), 128);
  options.stores = {first};
  EXPECT_EQ(Cache(options).sequence(iota(129)).length(), 128);
}

TEST_F(Tiers, GoOnWhileAStoreFailsAndUseItAgainAfterwards) {
  std::atomic<bool> down = true;
  store->before = [&](const std::string&) {
    if (down) throw std::runtime_error("down");
  };
  Harness harness(stored(plain()));
  harness.check(harness.prefill(iota(128)));
  harness.cache().flush();
  EXPECT_GE(harness.cache().stats().store_errors, 2);
  down = false;
  EXPECT_EQ(harness.sequence(iota(129)).length(), 128);
  harness.cache().flush();
  EXPECT_EQ(look(plain(), iota(129)), 128);
}

/// Takes the first bytes of every file, and no more.
struct FullDisk : FileCalls {
  FullDisk() { replace_file_calls(this); }
  ~FullDisk() override { replace_file_calls(nullptr); }

  ssize_t pwrite(int descriptor, const void* data, size_t size, off_t offset) override {
    if (offset == 0) return FileCalls::pwrite(descriptor, data, std::min<size_t>(size, 2000), 0);
    errno = ENOSPC;
    return -1;
  }
};

TEST_F(Tiers, GoOnWhileTheDiskIsFullAndUseItAgainAfterwards) {
  const Scratch scratch;
  CacheOptions options = stored(plain());
  options.stores = {std::make_shared<DirectoryStore>(scratch.path())};
  Harness harness(options);
  {
    const FullDisk disk;
    harness.check(harness.prefill(iota(128)));
    harness.cache().flush();
  }
  EXPECT_GT(harness.cache().stats().store_errors, 0);
  EXPECT_EQ(scratch.files(), 1) << "only the ledger";
  EXPECT_EQ(harness.sequence(iota(129)).length(), 128);
  harness.cache().flush();
  Harness other(options);
  const Twin restored = other.sequence(iota(129));
  EXPECT_EQ(restored.length(), 128);
  expect_intact(other, restored);
}

TEST_F(Tiers, NeitherStallNorStarveStepsWhileAStoreHangs) {
  std::promise<void> release;
  store->before = [gate = release.get_future().share()](const std::string& call) {
    if (call == "put") gate.wait();
  };
  Harness harness(stored(plain(18)));
  for (int64_t i = 0; i < 20; ++i) {
    Twin twin = harness.sequence();
    harness.fill({{.twin = &twin, .tokens = iota(72, 1000 * i)}});  // The whole pool.
  }
  EXPECT_EQ(harness.cache().stats().used_bytes, 0);
  harness.cache().drop_cached();
  release.set_value();
  harness.cache().flush();
  EXPECT_EQ(harness.cache().stats().store_errors, 0);
  for (int64_t i = 0; i < 20; ++i) EXPECT_EQ(look(plain(), iota(73, 1000 * i)), 72);
}

TEST_F(Tiers, DropAndCountWritesBeyondTheQueuesBound) {
  std::promise<void> release;
  const auto entered = std::make_shared<std::atomic<bool>>(false);
  store->before = [entered, gate = release.get_future().share()](const std::string&) {
    *entered = true;
    entered->notify_all();
    gate.wait();
  };
  Harness harness(stored(plain(1 << 14)));
  constexpr int64_t kPrompts = 2500;
  for (int64_t i = 0; i < kPrompts; ++i) {
    {
      Twin twin = harness.sequence();
      harness.fill({{.twin = &twin, .tokens = {i, i}}});
    }
    entered->wait(false);  // Or the writer might keep up for ever.
  }
  release.set_value();
  harness.cache().flush();
  EXPECT_GT(harness.cache().stats().store_errors, 0);
  EXPECT_EQ(store->puts + harness.cache().stats().store_errors, kPrompts);
}

TEST_F(Tiers, LetOtherCallsRunDuringALookUp) {
  serve(plain(), iota(100));
  Harness harness(stored(plain()));
  int64_t steps = 0;
  store->before = [&](const std::string& call) {
    if (call != "get") return;
    std::thread([&] { steps += harness.filled(1).length(); }).join();
  };
  EXPECT_EQ(harness.sequence(iota(100)).length(), 99);
  EXPECT_EQ(steps, 1);
  harness.cache().flush();
}

TEST_F(Tiers, LeaveAForkedChildAClearErrorAndItsOwnCaches) {
  CacheOptions options = stored(plain());
  options.threads = 1;
  std::optional<Harness> harness(options);
  harness->prefill(iota(100));
  harness->cache().flush();
  const pid_t child = fork();
  if (child == 0) {
    EXPECT_THROW(harness->cache().flush(), InvalidArgument);
    harness.reset();
    EXPECT_EQ(serve(options, iota(140)), 100);
    _exit(HasFailure() ? 1 : 0);
  }
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}

/// Tiny pools of three page sizes, on two threads each, over a store that loses and damages.
TEST_F(Tiers, GiveOnlyRightValuesWhilePagesAndEntriesComeAndGo) {
  for (const bool with_states : {false, true}) {
    std::list<Harness> caches;
    for (const int64_t page_size : {3, 16, 80}) {
      CacheOptions options = stored(with_states ? recurrent(2) : windowed(9, 2));
      options.layers.push_back(with_states ? small_layer(70) : chunked_layer(90, 70));
      options.page_size = page_size;
      options.memory = 32'000;
      caches.emplace_back(options);
    }
    std::atomic<int64_t> hits = 0;
    const auto work = [&](Harness& harness, uint64_t seed) {
      Random random(seed);
      for (int round = 0; round < 60; ++round) {
        const int64_t family = 1000 * random.between(0, 5);
        std::vector<Token> prompt = iota(13 * random.between(1, 15), family);
        // Half of the families have an image across two blocks, which comes with two endings.
        const Range range{55, 75};
        const bool has_image = family < 3000 && std::ssize(prompt) >= range.stop;
        if (has_image) {
          std::ranges::copy(image(join(iota(17), {random.between(0, 1)})), &prompt[range.start]);
        }
        Twin twin = harness.sequence(prompt);
        harness.check(twin);
        hits += twin.length() > 0 ? 1 : 0;
        try {
          while (twin.length() < std::ssize(prompt)) {
            const int64_t left = std::ssize(prompt) - twin.length();
            const int64_t count = random.one_in(2) ? 1 : std::min(left, random.between(2, 70));
            int64_t stop = twin.length() + count;
            if (has_image && stop > range.start) stop = std::max(stop, range.stop);
            harness.fill(
                {with_images(twin, {prompt.begin() + twin.length(), prompt.begin() + stop})});
          }
          expect_intact(harness, twin);
        } catch (const OutOfPages&) {
          harness.check(twin);
        }
        store->edit([&](MemoryStore::Entries& entries) {
          if (entries.empty()) return;
          const auto entry = std::next(entries.begin(), random.between(0, std::ssize(entries) - 1));
          entry->second[random.between(0, std::ssize(entry->second) - 1)] ^= std::byte{4};
          if (random.one_in(2)) entries.erase(entry);
        });
      }
    };
    std::vector<std::thread> threads;
    for (Harness& harness : caches) {
      for (int i = 0; i < 2; ++i) threads.emplace_back(work, std::ref(harness), threads.size());
    }
    for (std::thread& thread : threads) thread.join();
    EXPECT_GT(hits, 150);
    for (Harness& harness : caches) expect_nothing_held(harness.cache());
  }
}

TEST_F(Tiers, AreRefusedWithoutAModelIdOrStorage) {
  CacheOptions options = stored(plain());
  options.model_id = "";
  EXPECT_THROW(Cache{options}, InvalidArgument);
  options = stored(plain());
  options.device = "external";
  EXPECT_THROW(Cache{options}, InvalidArgument);
  options = stored(plain());
  options.stores.emplace_back();
  EXPECT_THROW(Cache{options}, InvalidArgument);
}

}  // namespace
}  // namespace pagedkv::test

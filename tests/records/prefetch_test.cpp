// Prefetches, draining and interrupts, as C++ calls them. The harness checks the values of each
// hit.
#include <chrono>
#include <future>
#include <thread>

#include "base/interrupt.h"
#include "cache/setups.h"
#include "cache/shutdown.h"
#include "records/fixtures.h"

namespace pagedkv::test {
namespace {

using namespace std::chrono_literals;

class Waits : public testing::Test {
 protected:
  [[nodiscard]] CacheOptions stored(CacheOptions options) const {
    options.model_id = "model";
    options.stores = {store};
    return options;
  }

  /// From now on, calls of `method` wait for `go`.
  void hold(const char* method) {
    store->before = [this, method, gate = go.get_future().share()](const std::string& call) {
      if (call != method) return;
      std::call_once(once_, [&] { entered.set_value(); });
      gate.wait();
    };
  }

  const std::shared_ptr<MemoryStore> store = std::make_shared<MemoryStore>();
  std::promise<void> entered;
  std::promise<void> go;

 private:
  std::once_flag once_;
};

TEST_F(Waits, APrefetchGivesEveryKindOfLayerBack) {
  for (const bool with_states : {false, true}) {
    Harness(stored(mixed(with_states, 2))).prefill(iota(150), nullptr, {"tenant"});
    Harness harness(stored(mixed(with_states, 2, 3)));
    EXPECT_TRUE(harness.cache().prefetch(iota(160), {.scope = "tenant", .stores = false}).done());
    EXPECT_EQ(harness.cache().match(iota(160), {"tenant"}), 0);
    harness.cache().prefetch(iota(160), {"tenant"}).wait();
    EXPECT_EQ(harness.cache().stats().used_bytes, 0);
    EXPECT_EQ(harness.cache().match(iota(160), {"tenant"}), 150);
    const Twin twin = harness.sequence(iota(160), {.scope = "tenant", .stores = false});
    EXPECT_EQ(twin.length(), 150);
    expect_intact(harness, twin);
  }
}

TEST_F(Waits, ALoadTakesItsPagesFromAPrefetch) {
  const Scratch scratch;
  Harness roomy(stored(plain()));
  const Twin saved = roomy.filled(30 * kPageSize);
  saved.real.save(scratch / "saved");
  roomy.prefill(iota(30 * kPageSize));
  roomy.cache().flush();

  hold("get");
  Harness harness(stored(plain(40)));
  const Prefetch prefetch = harness.cache().prefetch(iota(30 * kPageSize + 1));
  entered.get_future().wait();
  const Sequence loaded = harness.cache().load(scratch / "saved");
  harness.invariants().expect_after("load");
  go.set_value();
  prefetch.wait();
  const Twin twin = harness.sequence(iota(30 * kPageSize + 1), {.stores = false});
  EXPECT_EQ(twin.length(), 10 * kPageSize);
  harness.check(twin);
}

TEST_F(Waits, DrainKeepsToItsTimeoutAndCancelsPrefetches) {
  hold("put");
  Harness harness(stored(plain()));
  harness.prefill(iota(100), nullptr, {.stores = false});
  EXPECT_FALSE(is_flushed(harness.cache()));
  EXPECT_FALSE(drain(harness.cache(), 0ms));
  EXPECT_FALSE(drain(harness.cache(), 10ms));
  EXPECT_TRUE(harness.cache().prefetch(iota(100, 500)).done());
  go.set_value();
  EXPECT_TRUE(drain(harness.cache()));
  EXPECT_TRUE(is_flushed(harness.cache()));
  EXPECT_EQ(Harness(stored(plain())).sequence(iota(101)).length(), 100);
}

TEST_F(Waits, AScopeInterruptsTheCallsOfItsOwnThreadOnly) {
  hold("put");
  Harness harness(stored(plain()));
  harness.prefill(iota(100));
  auto other = std::async([&] { harness.cache().flush(); });
  int asked = 0;
  {
    const InterruptScope scope([&] { return ++asked == 2; });
    EXPECT_THROW(harness.cache().flush(), Interrupted);
  }
  go.set_value();
  other.get();
  EXPECT_EQ(asked, 2);
  EXPECT_EQ(harness.cache().last_store_error(), std::nullopt);
  EXPECT_THROW(InterruptScope({}), InvalidArgument);
}

TEST_F(Waits, AnInterruptedSaveOrLoadLeavesNothing) {
  const Scratch scratch;
  store->before = [](const std::string&) { std::this_thread::sleep_for(110ms); };
  Harness harness(stored(plain()));
  const Twin twin = harness.filled(100);
  twin.real.save(scratch / "whole");
  const auto before = figures(harness.cache());
  {
    // The slow look-up trips the scope, which then stops each later call at its first check.
    const InterruptScope scope([] { return true; });
    EXPECT_THROW(static_cast<void>(harness.cache().sequence(iota(100))), Interrupted);
    EXPECT_THROW(twin.real.save(scratch / "cut"), Interrupted);
    EXPECT_THROW(static_cast<void>(harness.cache().load(scratch / "whole")), Interrupted);
  }
  EXPECT_EQ(scratch.files(), 1);
  EXPECT_EQ(figures(harness.cache()), before);
}

}  // namespace
}  // namespace pagedkv::test

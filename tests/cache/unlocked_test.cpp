// What other calls may do while one uses pages or slabs outside the cache's lock.
#include <chrono>
#include <functional>
#include <future>
#include <memory>
#include <stdexcept>
#include <utility>

#include "cache/impl.h"
#include "cache/setups.h"
#include "platform/file_calls.h"
#include "records/fixtures.h"

namespace pagedkv::test {
namespace {

using namespace std::chrono_literals;

/// Takes the place of a cache's back end, and calls `hook` before it reads, moves or discards.
class HookedBackend final : public Backend {
 public:
  static void install(Cache& cache, std::function<void()> hook) {
    std::unique_ptr<Backend>& backend = detail::Access::impl(cache.sequence())->cache->backend;
    auto hooked = std::make_unique<HookedBackend>();
    hooked->real_ = std::move(backend);
    hooked->hook_ = std::move(hook);
    backend = std::move(hooked);
  }

  void read(size_t layer, std::span<const Span> spans, const MutableTensorView& keys,
            const MutableTensorView& values, Stream stream) override {
    hook_();
    real_->read(layer, spans, keys, values, stream);
  }
  void move_pages(std::span<const PageMove> moves) override {
    hook_();
    real_->move_pages(moves);
  }
  void discard(Range addresses) override {
    hook_();
    real_->discard(addresses);
  }

  std::unique_ptr<StepRunner> start(const StepWork& work) override { return real_->start(work); }
  void export_rows(size_t layer, std::span<const Span> spans, std::byte* keys,
                   std::byte* values) override {
    real_->export_rows(layer, spans, keys, values);
  }
  void import_rows(size_t layer, std::span<const Span> spans, const std::byte* keys,
                   const std::byte* values) override {
    real_->import_rows(layer, spans, keys, values);
  }
  void export_state(size_t state, int64_t snapshot, std::byte* to) override {
    real_->export_state(state, snapshot, to);
  }
  void import_state(size_t state, int64_t snapshot, const std::byte* from) override {
    real_->import_state(state, snapshot, from);
  }

 private:
  std::unique_ptr<Backend> real_;
  std::function<void()> hook_;
};

/// Calls `hook` before each read or write of a file.
class HookedFiles final : public FileCalls {
 public:
  explicit HookedFiles(std::function<void()> hook) : hook_(std::move(hook)) {
    replace_file_calls(this);
  }
  HookedFiles(const HookedFiles&) = delete;
  HookedFiles& operator=(const HookedFiles&) = delete;
  ~HookedFiles() override { replace_file_calls(nullptr); }

  ssize_t pread(int descriptor, void* data, size_t size, off_t offset) override {
    hook_();
    return FileCalls::pread(descriptor, data, size, offset);
  }
  ssize_t pwrite(int descriptor, const void* data, size_t size, off_t offset) override {
    hook_();
    return FileCalls::pwrite(descriptor, data, size, offset);
  }

 private:
  std::function<void()> hook_;
};

/// One sequence has a page in each of 16 slabs of eight, and a step needs half of those slabs.
class Scattered : public testing::Test {
 protected:
  Scattered() {
    for (Token id = 0; id < 16 * kPageSize; id += kPageSize) {
      harness_.fill({{&kept_, 0, iota(kPageSize, id)}, {&other_, 7 * kPageSize}});
    }
    other_.truncate(0);
  }

  [[nodiscard]] bool fits() { return harness_.fits(batch_, {.per_token = true}); }

  /// Whether the step was refused at some time when `hook` was called, and only during `call`.
  bool pins(const std::function<void(const std::function<void()>& hook)>& call) {
    EXPECT_TRUE(fits());
    bool refused = false;
    call([&] { refused |= !fits(); });
    EXPECT_TRUE(fits());
    return refused;
  }

  Harness harness_{{.layers = {small_layer()},
                    .memory = 24 * 1024,
                    .states = {{.shape = {256}}},
                    .page_size = kPageSize,
                    .threads = 1}};
  Twin kept_ = harness_.sequence();
  Twin other_ = harness_.sequence();
  const Batch batch_ = {{&other_, 15}};
};

TEST_F(Scattered, NoPageMovesWhileItIsRead) {
  EXPECT_TRUE(pins([&](const auto& hook) {
    HookedBackend::install(harness_.cache(), hook);
    harness_.check(kept_);
  }));
}

TEST_F(Scattered, NoPageMovesWhileItIsSavedOrLoaded) {
  const Scratch folder;
  EXPECT_TRUE(pins([&](const auto& hook) {
    const HookedFiles files(hook);
    kept_.real.save(folder / "record");
  }));
  std::optional<Sequence> loaded;  // It shares every page, so it takes no room.
  EXPECT_TRUE(pins([&](const auto& hook) {
    const HookedFiles files(hook);
    loaded = harness_.cache().load(folder / "record");
  }));
}

TEST_F(Scattered, AMoveThatFailsLeavesEveryPageWhereItWas) {
  bool failing = true;
  HookedBackend::install(harness_.cache(), [&] {
    if (std::exchange(failing, false)) throw std::runtime_error("the device is lost");
  });
  const int64_t used = harness_.cache().stats().used_bytes;
  EXPECT_THROW(harness_.run(batch_, {.per_token = true}), std::runtime_error);
  EXPECT_EQ(harness_.cache().stats().used_bytes, used);
  harness_.check(kept_);
  harness_.run(batch_, {.per_token = true});
  expect_intact(harness_, kept_);
}

TEST(Discarding, StopsOnlyTheStepsThatNeedThoseSlabs) {
  Harness harness(plain(80));
  Twin busy = harness.filled(1);
  harness.prefill(iota(64 * kPageSize));
  Twin waiting = harness.sequence();
  const Batch needs_all = {{&waiting, 77 * kPageSize}};
  std::future<void> others;
  std::future<void> step;
  HookedBackend::install(harness.cache(), [&] {
    if (others.valid()) return;
    others = std::async(std::launch::async, [&] {
      harness.fill({{&busy, 2 * kPageSize}});  // In slabs that were never used.
      EXPECT_TRUE(harness.fits(needs_all));
    });
    ASSERT_EQ(others.wait_for(60s), std::future_status::ready);
    step = std::async(std::launch::async, [&] { harness.fill(needs_all); });
    EXPECT_EQ(step.wait_for(100ms), std::future_status::timeout);
  });
  harness.cache().drop_cached();
  ASSERT_TRUE(step.valid());
  step.get();
  harness.check(waiting);
  harness.check(busy);
}

TEST(Discarding, GivesTheSlabsBackEvenIfItFails) {
  Harness harness(plain(8));
  harness.prefill(iota(8 * kPageSize));
  HookedBackend::install(harness.cache(), [] { throw std::runtime_error("the device is lost"); });
  EXPECT_THROW(harness.cache().drop_cached(), std::runtime_error);
  EXPECT_EQ(harness.filled(8 * kPageSize).length(), 8 * kPageSize);
}

}  // namespace
}  // namespace pagedkv::test

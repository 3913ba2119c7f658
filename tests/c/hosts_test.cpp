// Stores and executors through the C interface, the host's own among them.
#include <netinet/in.h>
#include <sys/socket.h>

#include <cerrno>
#include <cstring>
#include <stdexcept>
#include <thread>

#include "c/fixtures.h"
#include "records/fixtures.h"

namespace pagedkv::test::c {
namespace {

using Statuses = std::vector<pagedkv_key_status>;

struct MapStore {
  enum class Fault : uint8_t { kNone, kSilent, kNoBuffer, kBufferTwice, kUnknownStatus };

  Store open() {
    const pagedkv_store_callbacks callbacks{
        sizeof callbacks, this, contains, get, put, [](void* self) {
          ++static_cast<MapStore*>(self)->destroyed;
        }};
    Store store;
    EXPECT_OK(pagedkv_store_create(&callbacks, store.out()));
    return store;
  }

  static void contains(void* context, const char* const* keys, int64_t count,
                       pagedkv_key_status* statuses) {
    auto& self = *static_cast<MapStore*>(context);
    const std::scoped_lock lock(self.mutex);
    for (int64_t i = 0; i < count; ++i)
      statuses[i] = self.entries.contains(keys[i]) ? PAGEDKV_KEY_OK : PAGEDKV_KEY_MISSING;
  }

  static void get(void* context, const char* const* keys, int64_t count, pagedkv_buffer_fn buffer,
                  void* buffer_context, pagedkv_key_status* statuses) {
    auto& self = *static_cast<MapStore*>(context);
    if (self.fault == Fault::kSilent) return;
    contains(context, keys, count, statuses);
    if (self.fault == Fault::kNoBuffer) return;
    const std::scoped_lock lock(self.mutex);
    EXPECT_EQ(buffer(buffer_context, count, 1), nullptr);
    for (int64_t i = 0; i < count; ++i) {
      if (statuses[i] != PAGEDKV_KEY_OK) continue;
      const std::string& value = self.entries[keys[i]];
      void* place = buffer(buffer_context, i, std::ssize(value));
      if (place != nullptr) std::memcpy(place, value.data(), value.size());
      if (place == nullptr) statuses[i] = PAGEDKV_KEY_FAILED;
      if (self.fault == Fault::kBufferTwice) buffer(buffer_context, i, 1);
      if (self.fault == Fault::kUnknownStatus) statuses[i] = 77;
    }
  }

  static void put(void* context, const char* const* keys, const void* const* values,
                  const int64_t* sizes, int64_t count, pagedkv_key_status* statuses) {
    auto& self = *static_cast<MapStore*>(context);
    const std::scoped_lock lock(self.mutex);
    for (int64_t i = 0; i < count; ++i) {
      self.entries[keys[i]].assign(static_cast<const char*>(values[i]), sizes[i]);
      statuses[i] = PAGEDKV_KEY_OK;
    }
  }

  std::mutex mutex;
  std::map<std::string, std::string> entries;
  std::atomic<Fault> fault = Fault::kNone;
  std::atomic<int> destroyed = 0;
};

Cache cache_with(pagedkv_store* store) {
  auto options = sized<pagedkv_cache_options>();
  options.model_id = "weights";
  options.stores = &store;
  options.store_count = 1;
  return make_cache({plain_layer()}, options);
}

constexpr int64_t kPrompt = 512;

void fill(pagedkv_store* store) {
  const Cache cache = cache_with(store);
  append(cache, make_sequence(cache), count_up(0, kPrompt));
  EXPECT_OK(pagedkv_cache_flush(cache));
}

void expect_a_working_store(pagedkv_store* store) {
  const char* const keys[] = {"text", "empty", "declined", "absent"};
  const void* const values[] = {"a\0b", "", "x"};
  const int64_t sizes[] = {3, 0, 1};
  Statuses statuses(4, -1);
  ASSERT_OK(pagedkv_store_put(store, keys, values, sizes, 3, statuses.data()));
  EXPECT_EQ(statuses, (Statuses{PAGEDKV_KEY_OK, PAGEDKV_KEY_OK, PAGEDKV_KEY_OK, -1}));
  ASSERT_OK(pagedkv_store_contains(store, keys, 4, statuses.data()));
  EXPECT_EQ(statuses,
            (Statuses{PAGEDKV_KEY_OK, PAGEDKV_KEY_OK, PAGEDKV_KEY_OK, PAGEDKV_KEY_MISSING}));
  std::string read[2] = {"?", "?"};
  const pagedkv_buffer_fn buffer = [](void* context, int64_t index, int64_t size) -> void* {
    return index < 2 ? static_cast<std::string*>(context)[index].assign(size, '?').data() : nullptr;
  };
  ASSERT_OK(pagedkv_store_get(store, keys, 4, buffer, read, statuses.data()));
  EXPECT_EQ(statuses,
            (Statuses{PAGEDKV_KEY_OK, PAGEDKV_KEY_OK, PAGEDKV_KEY_FAILED, PAGEDKV_KEY_MISSING}));
  EXPECT_EQ(read[0], std::string("a\0b", 3));
  EXPECT_EQ(read[1], "");

  fill(store);
  const Cache cache = cache_with(store);
  const Ints prompt = count_up(0, kPrompt + 1);
  const Sequence sequence = make_sequence(cache, prompt);
  ASSERT_EQ(length(sequence), kPrompt);
  EXPECT_TRUE(agree(append(cache, sequence, {kPrompt}), expected_output(prompt), kFloat32Sums));
  EXPECT_EQ(stats(cache).store_errors, 0);
}

TEST(CStore, ADirectory) {
  const Scratch scratch;
  Store store;
  ASSERT_OK(pagedkv_directory_store_create(scratch.path().c_str(), nullptr, store.out()));
  expect_a_working_store(store);
  const pagedkv_directory_options tiny{sizeof tiny, 100};
  EXPECT_TRUE(fails(pagedkv_directory_store_create(scratch.path().c_str(), &tiny, store.out()),
                    "size is 100"));
}

TEST(CStore, TheHostsOwnLastsAsLongAsItsLastUser) {
  MapStore host;
  Store store = host.open();
  expect_a_working_store(store);
  Cache cache = cache_with(store);
  store.reset();
  EXPECT_EQ(length(make_sequence(cache, count_up(0, kPrompt + 1))), kPrompt);
  EXPECT_EQ(host.destroyed, 0);
  cache.reset();
  EXPECT_EQ(host.destroyed, 1);
}

TEST(CStore, APrefetchBringsWhatMemoryLacks) {
  MapStore host;
  const Store store = host.open();
  fill(store);
  const Cache cache = cache_with(store);
  const Ints prompt = count_up(0, kPrompt + 1);
  auto in_memory = sized<pagedkv_lookup_options>();
  in_memory.no_stores = 1;
  EXPECT_EQ(length(make_sequence(cache, prompt, in_memory)), 0);
  Owner<pagedkv_prefetch, pagedkv_prefetch_destroy> prefetch;
  int32_t done = -1;
  int64_t hit = -1;
  {
    const std::scoped_lock stall(host.mutex);
    ASSERT_OK(pagedkv_cache_prefetch(cache, prompt.data(), kPrompt + 1, nullptr, prefetch.out()));
    EXPECT_OK(pagedkv_prefetch_done(prefetch, &done));
    EXPECT_OK(pagedkv_cache_match(cache, prompt.data(), kPrompt + 1, nullptr, &hit));
    EXPECT_EQ(std::pair(done, hit), std::pair(0, int64_t{0}));
  }
  EXPECT_OK(pagedkv_prefetch_wait(prefetch));
  EXPECT_OK(pagedkv_prefetch_done(prefetch, &done));
  EXPECT_OK(pagedkv_cache_match(cache, prompt.data(), kPrompt + 1, nullptr, &hit));
  EXPECT_EQ(std::pair(done, hit), std::pair(1, kPrompt));
  const Sequence sequence = make_sequence(cache, prompt, in_memory);
  ASSERT_EQ(length(sequence), kPrompt);
  EXPECT_TRUE(agree(append(cache, sequence, {kPrompt}), expected_output(prompt), kFloat32Sums));
  const char* message = "unset";
  EXPECT_OK(pagedkv_cache_last_store_error(cache, &message));
  EXPECT_EQ(message, nullptr);
  EXPECT_TRUE(fails(pagedkv_prefetch_wait(nullptr), "prefetch"));
}

TEST(CStore, AHostThatBreaksTheContractIsACountedMiss) {
  using enum MapStore::Fault;
  MapStore host;
  const Store store = host.open();
  fill(store);
  const std::string key = host.entries.begin()->first;
  for (const auto fault : {kSilent, kNoBuffer, kBufferTwice, kUnknownStatus}) {
    host.fault = fault;
    const Cache cache = cache_with(store);
    EXPECT_EQ(length(make_sequence(cache, count_up(0, kPrompt + 1))), 0);
    EXPECT_GT(stats(cache).store_errors, 0);
    const char* message = nullptr;
    ASSERT_OK(pagedkv_cache_last_store_error(cache, &message));
    EXPECT_TRUE(std::string_view(message).starts_with("store 0 failed in get")) << message;

    const char* const name = key.c_str();
    std::string value;
    const pagedkv_buffer_fn buffer = [](void* to, int64_t, int64_t size) -> void* {
      return static_cast<std::string*>(to)->assign(size, 0).data();
    };
    pagedkv_key_status status = -1;
    EXPECT_OK(pagedkv_store_get(store, &name, 1, buffer, &value, &status));
    EXPECT_EQ(status, PAGEDKV_KEY_FAILED);
  }
}

TEST(CStore, ValkeyGivesTheReasonAndNeverThePassword) {
  // A port of this test's own, where nothing listens.
  const int holder = socket(AF_INET, SOCK_STREAM, 0);
  sockaddr_in address{};
  address.sin_family = AF_INET;
  address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
  socklen_t size = sizeof address;
  ASSERT_EQ(bind(holder, reinterpret_cast<sockaddr*>(&address), size), 0);
  ASSERT_EQ(getsockname(holder, reinterpret_cast<sockaddr*>(&address), &size), 0);
  const std::string server = "127.0.0.1:" + std::to_string(ntohs(address.sin_port));
  Store store;
  const pagedkv_status made =
      pagedkv_valkey_store_create(("valkey://:s3cret@" + server).c_str(), store.out());
  if (PAGEDKV_TEST_VALKEY) {
    EXPECT_OK(made);
    const char* const key = "key";
    pagedkv_key_status status = -1;
    EXPECT_TRUE(fails(pagedkv_store_contains(store, &key, 1, &status), server, PAGEDKV_IO_ERROR));
    EXPECT_EQ(status, PAGEDKV_KEY_FAILED);
    EXPECT_EQ(std::strstr(pagedkv_last_error(), "s3cret"), nullptr);
  } else {
    EXPECT_TRUE(fails(made, "hiredis"));
  }
  close(holder);
}

struct Threads {
  enum class Fault : uint8_t {
    kNone,
    kSkips,
    kRepeats,
    kOverruns,
    kThrows,
    kThrowsAnInt,
    kNoMemory
  };

  static void parallel_for(void* context, int64_t count, pagedkv_task_fn task, void* task_context) {
    auto& self = *static_cast<Threads*>(context);
    ++self.calls;
    if (self.fault == Fault::kThrows) throw std::logic_error("the pool is gone");
    if (self.fault == Fault::kThrowsAnInt) throw 3;
    if (self.fault == Fault::kNoMemory) throw std::bad_alloc();
    std::thread other([&] {
      for (int64_t i = 1; i < count; ++i) task(task_context, i);
    });
    if (self.fault != Fault::kSkips) task(task_context, 0);
    other.join();
    if (self.fault == Fault::kRepeats) task(task_context, 0);
    if (self.fault == Fault::kOverruns) task(task_context, count);
  }

  Fault fault = Fault::kNone;
  int calls = 0;
  int destroyed = 0;
};

TEST(CExecutor, RunsKernelsOrFailsTheCall) {
  Threads host;
  const pagedkv_executor_callbacks callbacks{
      sizeof callbacks, &host, Threads::parallel_for,
      [](void* self) { ++static_cast<Threads*>(self)->destroyed; }};
  Executor executor;
  ASSERT_OK(pagedkv_executor_create(&callbacks, executor.out()));
  auto options = sized<pagedkv_cache_options>();
  options.executor = executor;
  Cache cache = make_cache({plain_layer()}, options);
  executor.reset();

  const Ints ids = count_up(0, 1000);  // Enough work to be worth threads.
  const Values outputs = append(cache, make_sequence(cache), ids);
  EXPECT_GT(host.calls, 0);
  EXPECT_TRUE(agree(std::span(outputs).last(kDim), expected_output(ids), kFloat32Sums));

  using enum Threads::Fault;
  const Floats rows({1000, 1, kDim}, keys_of(ids));
  const Floats out({1000, 1, kDim});
  for (const auto& [fault, cause, status] : {std::tuple{kSkips, "run each once", PAGEDKV_ERROR},
                                             {kRepeats, "repeated", PAGEDKV_ERROR},
                                             {kOverruns, "wrong", PAGEDKV_ERROR},
                                             {kThrows, "the pool is gone", PAGEDKV_ERROR},
                                             {kThrowsAnInt, "unknown type", PAGEDKV_ERROR},
                                             {kNoMemory, "out of memory", PAGEDKV_OUT_OF_MEMORY}}) {
    const Step step = make_step(cache, make_sequence(cache), 1000);
    host.fault = fault;
    EXPECT_TRUE(fails(pagedkv_step_attend(step, 0, rows, rows, rows, out, nullptr), cause, status));
  }
  EXPECT_EQ(host.destroyed, 0);
  cache.reset();
  EXPECT_EQ(host.destroyed, 1);
}

}  // namespace
}  // namespace pagedkv::test::c

// What only C can get wrong: null pointers, struct sizes, constants and DLPack's fields.
#include <cstddef>
#include <cstring>
#include <functional>
#include <thread>

#include "c/fixtures.h"
#include "records/fixtures.h"

namespace pagedkv::test::c {
namespace {

pagedkv_status try_layers(const void* layers, int64_t count = 1,
                          pagedkv_cache_options options = {}) {
  options.struct_size = sizeof options;
  options.layers = static_cast<const pagedkv_layer*>(layers);
  options.layer_count = count;
  options.memory = 1 << 20;
  Cache cache;
  return pagedkv_cache_create(&options, cache.out());
}

class CArguments : public testing::Test {
 protected:
  Cache cache_ = make_cache();
  Sequence sequence_ = make_sequence(cache_);
  Step step_ = make_step(cache_, sequence_, 1);
  Floats row_{{1, 1, kDim}, keys_of({1})};
};

/// Calls `function` once for each of its pointers, with that one null. All must be required.
template <class... Parameters, class... Arguments>
void expect_nulls_refused(pagedkv_status (*function)(Parameters...),
                          const Arguments&... arguments) {
  const auto null_at = [&]<size_t... I>(size_t chosen, std::index_sequence<I...>) {
    // A literal nullptr stands for a pointer that is optional.
    const bool needed[] = {
        (std::is_pointer_v<Parameters> && !std::is_null_pointer_v<Arguments>)...};
    if (!needed[chosen]) return;
    EXPECT_TRUE(fails(function((I == chosen ? Parameters{} : Parameters(arguments))...), "NULL"))
        << "argument " << chosen << " of " << testing::internal::GetTypeName<decltype(function)>();
  };
  for (size_t i = 0; i < sizeof...(Parameters); ++i)
    null_at(i, std::index_sequence_for<Parameters...>());
}

TEST_F(CArguments, EveryRequiredPointerIsChecked) {
  const Scratch scratch;
  const std::string file = scratch / "saved";
  const char* const path = file.c_str();
  ASSERT_OK(pagedkv_sequence_save(sequence_, path));
  Record record;
  ASSERT_OK(pagedkv_inspect_record(path, record.out()));
  Store store;
  ASSERT_OK(pagedkv_directory_store_create((scratch / "store").c_str(), nullptr, store.out()));
  const Sequence idle = make_sequence(cache_);
  auto options = sized<pagedkv_cache_options>();
  options.device = "external";
  const Cache external = make_cache({plain_layer()}, options);
  const Step planned = make_step(external, make_sequence(external), 1);

  Cache cache;
  Sequence sequence;
  Step step;
  Store new_store;
  Executor executor;
  Record new_record;
  int64_t number = 1;
  int32_t flag = 0;
  const char* key = "key";
  const void* value = "v";
  const pagedkv_range range{};
  const pagedkv_append batch{sizeof batch, idle, 1, nullptr, nullptr, nullptr, 0};
  const pagedkv_accept accept{sizeof accept, sequence_, nullptr, 0};
  const pagedkv_buffer_fn buffer = [](void*, int64_t, int64_t) -> void* { return nullptr; };
  const auto store_calls = sized<pagedkv_store_callbacks>();
  const auto executor_calls = sized<pagedkv_executor_callbacks>();
  auto counters = sized<pagedkv_stats>();
  auto table = sized<pagedkv_page_table>();
  auto info = sized<pagedkv_record_info>();
  auto tensor = sized<pagedkv_record_tensor>();
  auto build = sized<pagedkv_build_info>();

  expect_nulls_refused(pagedkv_cache_create, &options, cache.out());
  expect_nulls_refused(pagedkv_cache_sequence, cache_, &number, 1, nullptr, sequence.out());
  expect_nulls_refused(pagedkv_cache_load, cache_, path, sequence.out());
  expect_nulls_refused(pagedkv_cache_flush, cache_);
  expect_nulls_refused(pagedkv_cache_step, cache_, &batch, 1, nullptr, step.out());
  expect_nulls_refused(pagedkv_cache_fits, cache_, &batch, 1, nullptr, &flag);
  expect_nulls_refused(pagedkv_cache_drop_cached, cache_);
  expect_nulls_refused(pagedkv_cache_stats, cache_, &counters);
  expect_nulls_refused(pagedkv_cache_page_count, external, &number);
  expect_nulls_refused(pagedkv_sequence_length, idle, &number);
  expect_nulls_refused(pagedkv_sequence_tokens, idle, nullptr, 0, &number);
  expect_nulls_refused(pagedkv_sequence_fork, idle, 0, sequence.out());
  expect_nulls_refused(pagedkv_sequence_truncate, idle, 0);
  expect_nulls_refused(pagedkv_sequence_rewind_point, idle, 0, &number);
  expect_nulls_refused(pagedkv_sequence_slide, idle, 1, 0);
  expect_nulls_refused(pagedkv_sequence_keep, idle, &range, 1);
  expect_nulls_refused(pagedkv_sequence_read, idle, 0, 0, 0, row_, row_, nullptr);
  expect_nulls_refused(pagedkv_sequence_save, idle, path);
  expect_nulls_refused(pagedkv_sequence_close, idle);
  expect_nulls_refused(pagedkv_sequence_is_open, idle, &flag);
  expect_nulls_refused(pagedkv_step_positions, step_, nullptr, 0, &number);
  expect_nulls_refused(pagedkv_step_write, step_, 0, row_, nullptr);
  expect_nulls_refused(pagedkv_step_attend, step_, 0, row_, nullptr, nullptr, row_, nullptr);
  expect_nulls_refused(pagedkv_step_state, step_, 0, row_);
  expect_nulls_refused(pagedkv_step_set_state, step_, 0, row_);
  expect_nulls_refused(pagedkv_step_page_table, planned, &table);
  expect_nulls_refused(pagedkv_step_commit, step_, &accept, 1);
  expect_nulls_refused(pagedkv_step_abort, step_);
  expect_nulls_refused(pagedkv_step_is_open, step_, &flag);
  expect_nulls_refused(pagedkv_merge_states, row_, row_, 1, row_, row_, nullptr);
  expect_nulls_refused(pagedkv_directory_store_create, path, nullptr, new_store.out());
  expect_nulls_refused(pagedkv_valkey_store_create, key, new_store.out());
  expect_nulls_refused(pagedkv_store_create, &store_calls, new_store.out());
  expect_nulls_refused(pagedkv_store_contains, store, &key, 1, &flag);
  expect_nulls_refused(pagedkv_store_get, store, &key, 1, buffer, nullptr, &flag);
  expect_nulls_refused(pagedkv_store_put, store, &key, &value, &number, 1, &flag);
  expect_nulls_refused(pagedkv_executor_create, &executor_calls, executor.out());
  expect_nulls_refused(pagedkv_inspect_record, path, new_record.out());
  expect_nulls_refused(pagedkv_verify_record, path, nullptr);
  expect_nulls_refused(pagedkv_record_get_info, record, &info);
  expect_nulls_refused(pagedkv_record_get_metadata, record, 0, &key, &key);
  expect_nulls_refused(pagedkv_record_get_tensor, record, 0, &tensor);
  expect_nulls_refused(pagedkv_get_build_info, &build);

  EXPECT_TRUE(fails(pagedkv_store_create(&store_calls, new_store.out()), "contains, get and put"));
  EXPECT_TRUE(fails(pagedkv_executor_create(&executor_calls, executor.out()), "parallel_for"));
  key = nullptr;
  EXPECT_TRUE(fails(pagedkv_store_contains(store, &key, 1, &flag), "a key is NULL"));
  const pagedkv_append nobody{sizeof nobody, nullptr, 1, nullptr, nullptr, nullptr, 0};
  EXPECT_TRUE(fails(pagedkv_cache_fits(cache_, &nobody, 1, nullptr, &flag), "sequence of batch"));
  const auto nothing = sized<pagedkv_accept>();
  EXPECT_TRUE(fails(pagedkv_step_commit(step_, &nothing, 1), "sequence of accept"));
}

TEST_F(CArguments, AFailedCallNullsTheHandleAndTellsItsOwnThread) {
  pagedkv_sequence* handle = sequence_;
  EXPECT_TRUE(fails(pagedkv_cache_sequence(cache_, nullptr, -2, nullptr, &handle),
                    "pagedkv_cache_sequence: the count of tokens is -2"));
  EXPECT_EQ(handle, nullptr);
  const std::string message = pagedkv_last_error();
  std::thread([] {
    EXPECT_STREQ(pagedkv_last_error(), "");
    EXPECT_TRUE(fails(pagedkv_cache_flush(nullptr), "cache is NULL"));
  }).join();
  EXPECT_OK(pagedkv_cache_flush(cache_));
  EXPECT_EQ(pagedkv_last_error(), message);
}

TEST_F(CArguments, AStreamReachesTheCacheWhichHasNoUseForItOnTheCpu) {
  void* const stream = &row_;
  const Sequence idle = make_sequence(cache_);
  const pagedkv_append batch{sizeof batch, idle, 1, nullptr, nullptr, nullptr, 0};
  const pagedkv_step_options options{sizeof options, stream, 0};
  Step step;
  EXPECT_TRUE(fails(pagedkv_cache_step(cache_, &batch, 1, &options, step.out()), "stream"));
  const Floats none({0, 1, kDim});
  EXPECT_TRUE(fails(pagedkv_sequence_read(idle, 0, 0, 0, none, none, stream), "stream"));
}

TEST_F(CArguments, BadTensorsAreNamedAndLeaveTheStepOpen) {
  const std::pair<const char*, std::function<void(DLTensor&)>> cases[] = {
      {"k has 4 lanes", [](DLTensor& t) { t.dtype.lanes = 4; }},
      {"k has 0 lanes", [](DLTensor& t) { t.dtype.lanes = 0; }},
      {"code 2 with 8 bits", [](DLTensor& t) { t.dtype.bits = 8; }},
      {"code 5",
       [](DLTensor& t) {
         t.dtype = {5, 64, 1};
       }},  // Complex.
      {"code 8",
       [](DLTensor& t) {
         t.dtype = {8, 8, 1};
       }},  // E4M3 with infinities.
      {"code 11",
       [](DLTensor& t) {
         t.dtype = {11, 8, 1};
       }},  // E4M3 with another bias.
      {"k has dtype int32", [](DLTensor& t) { t.dtype.code = kDLInt; }},
      {"device_type 8", [](DLTensor& t) { t.device.device_type = kDLMetal; }},
      {"device_type 0", [](DLTensor& t) { t.device = {}; }},
      {"k is on cuda:3",
       [](DLTensor& t) {
         t.device = {kDLCUDA, 3};
       }},
      {"ndim -1", [](DLTensor& t) { t.ndim = -1; }},
      {"ndim 9", [](DLTensor& t) { t.ndim = 9; }},
      {"k has shape []", [](DLTensor& t) { t.ndim = 0, t.shape = nullptr; }},
      {"NULL shape", [](DLTensor& t) { t.shape = nullptr; }},
      {"no data", [](DLTensor& t) { t.data = nullptr, t.byte_offset = 4096; }},
      {"not aligned", [](DLTensor& t) { t.byte_offset = 2; }},
      {"byte_offset", [](DLTensor& t) { t.byte_offset = UINT64_MAX - 3; }}};
  for (const auto& [cause, change] : cases) {
    DLTensor k = row_.tensor;
    change(k);
    EXPECT_TRUE(fails(pagedkv_step_write(step_, 0, &k, row_), cause)) << cause;
  }
  EXPECT_OK(pagedkv_step_write(step_, 0, row_, row_));
  EXPECT_OK(pagedkv_step_commit(step_, nullptr, 0));
}

TEST(COptions, BadValuesAreNamed) {
  static const double frequency = 1;
  static const pagedkv_rope uncounted{sizeof uncounted, 0, 0, &frequency, 0, 0, 0, 0};
  static const pagedkv_spill nowhere = sized<pagedkv_spill>();
  static const pagedkv_state unsized{sizeof unsized, nullptr, 0, {}, &frequency, 0};
  static pagedkv_store* const no_store = nullptr;
  using Change = std::function<void(pagedkv_layer&, pagedkv_cache_options&)>;
  const std::pair<const char*, Change> cases[] = {
      {"layer 0: format", [](auto& l, auto&) { l.format = 0; }},
      {"format is 8", [](auto& l, auto&) { l.format = 8; }},
      {"format is 257", [](auto& l, auto&) { l.format = 257; }},
      {"value_format is -1", [](auto& l, auto&) { l.value_format = -1; }},
      {"window is -1", [](auto& l, auto&) { l.window = -1; }},
      {"has_shares is 0", [](auto& l, auto&) { l.shares = 1; }},
      {"frequency_count is 0", [](auto& l, auto&) { l.rope = &uncounted; }},
      {"initial_size is 0", [](auto&, auto& o) { o.states = &unsized, o.state_count = 1; }},
      {"states is NULL", [](auto&, auto& o) { o.state_count = 1; }},
      {"threads is -1", [](auto&, auto& o) { o.threads = -1; }},
      {"abacus", [](auto&, auto& o) { o.device = "abacus"; }},
      {"directory of spill is NULL", [](auto&, auto& o) { o.spill = &nowhere; }},
      {"element of stores", [](auto&, auto& o) { o.stores = &no_store, o.store_count = 1; }}};
  for (const auto& [cause, change] : cases) {
    pagedkv_layer layer = plain_layer();
    pagedkv_cache_options options{};
    change(layer, options);
    EXPECT_TRUE(fails(try_layers(&layer, 1, options), cause)) << cause;
  }
}

TEST(CStructs, ArraysFromAnOlderHeaderGetTheDefaults) {
  struct OldLayer {
    int64_t struct_size, query_heads, kv_heads, head_dim;
    int32_t format, value_format;
  };
  const std::vector<OldLayer> layers = {{sizeof(OldLayer), 1, 1, 8, PAGEDKV_FORMAT_FLOAT32, 0},
                                        {sizeof(OldLayer), 2, 2, 16, PAGEDKV_FORMAT_FLOAT16, 0}};
  pagedkv_cache_options options;
  std::memset(&options, 0xff, sizeof options);  // What lies past the old end is never read.
  options.struct_size = offsetof(pagedkv_cache_options, states);
  options.layers = reinterpret_cast<const pagedkv_layer*>(layers.data());
  options.layer_count = 2;
  options.memory = 1 << 20;
  Cache cache;
  ASSERT_OK(pagedkv_cache_create(&options, cache.out()));
  const Step step = make_step(cache, make_sequence(cache), 1);
  EXPECT_EQ(stats(cache).used_bytes, 32 * 2 * (8 * 4 + 2 * 16 * 2));
}

TEST(CStructs, FromANewerHeaderWorkUnlessTheyUseWhatIsNew) {
  struct NewLayer {
    pagedkv_layer known = plain_layer();
    int64_t unknown = 0;
  } layers[2];
  for (NewLayer& layer : layers) layer.known.struct_size = sizeof layer;
  EXPECT_OK(try_layers(layers, 2));
  layers[1].unknown = int64_t{1} << 56;
  EXPECT_TRUE(fails(try_layers(layers, 2), "newer pagedkv"));
  layers[1].known.struct_size = sizeof(pagedkv_layer);
  EXPECT_TRUE(fails(try_layers(layers, 2), "struct_size of layers[1]"));
  for (const int64_t size : {0, 8, -8, 4, 36, 1 << 20}) {
    layers[0].known.struct_size = size;
    EXPECT_TRUE(fails(try_layers(layers), "struct_size of layers is " + std::to_string(size)));
  }
}

TEST_F(CArguments, StructsAreFilledUpToTheirOwnSize) {
  struct {
    pagedkv_stats known;
    int64_t unknown;
  } filled{};
  EXPECT_TRUE(fails(pagedkv_cache_stats(cache_, &filled.known), "struct_size of stats is 0"));
  filled.known.struct_size = offsetof(pagedkv_stats, used_bytes);
  filled.known.used_bytes = filled.unknown = -1;
  EXPECT_OK(pagedkv_cache_stats(cache_, &filled.known));
  EXPECT_EQ((Ints{filled.known.struct_size, filled.known.page_size, filled.known.used_bytes}),
            (Ints{16, 4, -1}));
  filled.known.struct_size = sizeof filled;
  EXPECT_OK(pagedkv_cache_stats(cache_, &filled.known));
  EXPECT_EQ((Ints{filled.known.used_bytes, filled.unknown}), (Ints{4 * 2 * kDim * 4, 0}));
}

}  // namespace
}  // namespace pagedkv::test::c

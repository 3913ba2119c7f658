// Caches, sequences and records through the C interface.
#include <pagedkv/build_info.h>

#include <cerrno>

#include "c/fixtures.h"
#include "records/fixtures.h"

namespace pagedkv::test::c {
namespace {

constexpr int64_t kPageBytes = 4 * 2 * kDim * sizeof(float);

pagedkv_cache_options with_pages(int64_t pages) {
  auto options = sized<pagedkv_cache_options>();
  options.memory = pages * kPageBytes;
  return options;
}

TEST(CSequence, ForksTruncatesAndHides) {
  const Cache cache = make_cache();
  const Sequence sequence = make_sequence(cache);
  append(cache, sequence, count_up(0, 10));
  Sequence branch;
  ASSERT_OK(pagedkv_sequence_fork(sequence, 3, branch.out()));
  EXPECT_TRUE(agree(append(cache, branch, {20}), expected_output({0, 1, 2, 20}), kFloat32Sums));
  EXPECT_TRUE(fails(pagedkv_sequence_fork(sequence, -1, branch.out()), "at is -1"));

  ASSERT_OK(pagedkv_sequence_fork(sequence, PAGEDKV_END, branch.out()));
  const pagedkv_range ranges[] = {{7, 9}, {1, 2}};
  ASSERT_OK(pagedkv_sequence_keep(branch, ranges, 2));
  EXPECT_TRUE(agree(append(cache, branch, {21}), expected_output({1, 7, 8, 21}), kFloat32Sums));

  ASSERT_OK(pagedkv_sequence_truncate(sequence, 8));
  const Floats keys({2, 1, kDim});
  const Floats values({2, 1, kDim});
  ASSERT_OK(pagedkv_sequence_read(sequence, 0, 3, 5, keys, values, nullptr));
  EXPECT_EQ(keys.values(), keys_of({3, 4}));
  EXPECT_EQ(values.values(), values_of({3, 4}));
  ASSERT_OK(pagedkv_sequence_slide(sequence, 4, 1));
  EXPECT_TRUE(agree(append(cache, sequence, {22}), expected_output({0, 6, 7, 22}), kFloat32Sums));
}

TEST(CSequence, GoesBackAsFarAsRewindSays) {
  pagedkv_layer layer = plain_layer();
  layer.window = 4;
  auto options = sized<pagedkv_cache_options>();
  options.rewind = 6;
  const Cache cache = make_cache({layer}, options);
  const Sequence sequence = make_sequence(cache);
  append(cache, sequence, count_up(0, 40));
  int64_t point = -1;
  EXPECT_OK(pagedkv_sequence_rewind_point(sequence, 34, &point));
  EXPECT_EQ(point, 34);
  EXPECT_OK(pagedkv_sequence_rewind_point(sequence, 20, &point));
  EXPECT_EQ(point, 0);
  EXPECT_TRUE(
      fails(pagedkv_sequence_truncate(sequence, 20), "length is 20", PAGEDKV_CANNOT_REWIND));
  EXPECT_EQ(length(sequence), 40);
}

TEST(CSequence, OutlivesItsCacheAndCloses) {
  Cache cache = make_cache();
  const Sequence sequence = make_sequence(cache);
  const Step step = make_step(cache, sequence, 1);
  cache.reset();
  const Floats row({1, 1, kDim}, keys_of({1}));
  EXPECT_OK(pagedkv_step_write(step, 0, row, row));
  EXPECT_TRUE(fails(pagedkv_sequence_close(sequence), "open step"));
  EXPECT_OK(pagedkv_step_commit(step, nullptr, 0));
  EXPECT_EQ(length(sequence), 1);
  for (const int32_t expected : {1, 0}) {
    int32_t open = -1;
    EXPECT_OK(pagedkv_sequence_is_open(sequence, &open));
    EXPECT_EQ(open, expected);
    EXPECT_OK(pagedkv_sequence_close(sequence));
  }
  EXPECT_TRUE(fails(pagedkv_sequence_truncate(sequence, 0), "closed"));
}

TEST(CCache, ReusesPrefixesWithinAScopeAndALimit) {
  const Cache cache = make_cache({plain_layer()}, with_pages(10));
  const Ints prompt = count_up(100, 109);
  append(cache, make_sequence(cache), count_up(100, 108));
  EXPECT_EQ(length(make_sequence(cache, prompt, {0, "other", 0, 0, 0})), 0);
  EXPECT_EQ(length(make_sequence(cache, prompt, {0, nullptr, 1, 0, 0})), 0);
  const Sequence limited = make_sequence(cache, prompt, {0, nullptr, 1, 4, 0});

  Ints tokens(4, -1);
  int64_t count = 0;
  EXPECT_OK(pagedkv_sequence_tokens(limited, nullptr, 0, &count));
  EXPECT_EQ(std::exchange(count, 0), 4);
  EXPECT_TRUE(fails(pagedkv_sequence_tokens(limited, tokens.data(), 3, &count), "capacity is 3"));
  EXPECT_EQ(count, 4);
  EXPECT_EQ(tokens, Ints(4, -1));
  EXPECT_OK(pagedkv_sequence_tokens(limited, tokens.data(), 4, &count));
  EXPECT_EQ(tokens, count_up(100, 104));
  EXPECT_TRUE(agree(append(cache, make_sequence(cache, prompt), {108}), expected_output(prompt),
                    kFloat32Sums));

  const pagedkv_stats now = stats(cache);
  EXPECT_EQ((Ints{now.page_size, now.used_bytes, now.cached_bytes, now.free_bytes,
                  now.lookup_tokens, now.hit_tokens, now.evicted_pages}),
            (Ints{4, kPageBytes, 2 * kPageBytes, 7 * kPageBytes, 36, 12, 0}));
  append(cache, make_sequence(cache), count_up(0, 32));
  EXPECT_EQ(stats(cache).evicted_pages, 1);
  EXPECT_OK(pagedkv_cache_drop_cached(cache));
  EXPECT_EQ(stats(cache).cached_bytes, 0);
}

TEST(CCache, RunsOutOfPagesOrSpills) {
  const Scratch scratch;
  const pagedkv_spill spill{sizeof spill, scratch.path().c_str(), 0};
  const pagedkv_spill small{sizeof small, scratch.path().c_str(), 1 << 20};
  for (const auto& [given, too_many] :
       {std::pair<const pagedkv_spill*, int64_t>{nullptr, 9}, {&small, 1 << 16}}) {
    pagedkv_cache_options options = with_pages(2);
    options.spill = given;
    const Cache cache = make_cache({plain_layer()}, options);
    const Sequence sequence = make_sequence(cache);
    pagedkv_append batch{sizeof batch, sequence, 8, nullptr, nullptr, nullptr, 0};
    int32_t fits = -1;
    EXPECT_OK(pagedkv_cache_fits(cache, &batch, 1, nullptr, &fits));
    EXPECT_EQ(fits, 1);
    batch.count = too_many;
    EXPECT_OK(pagedkv_cache_fits(cache, &batch, 1, nullptr, &fits));
    EXPECT_EQ(fits, 0);
    Step step;
    EXPECT_TRUE(fails(pagedkv_cache_step(cache, &batch, 1, nullptr, step.out()), "step",
                      PAGEDKV_OUT_OF_PAGES));
  }
  pagedkv_cache_options options = with_pages(2);
  options.spill = &spill;
  const Cache cache = make_cache({plain_layer()}, options);
  const Sequence sequence = make_sequence(cache);
  append(cache, sequence, count_up(0, 19));
  EXPECT_TRUE(agree(append(cache, sequence, {19}), expected_output(count_up(0, 20)), kFloat32Sums));
  EXPECT_EQ(stats(cache).spilled_bytes, 3 * kPageBytes);
}

class CRecord : public testing::Test {
 protected:
  CRecord() {
    const Cache cache = cache_for("weights");
    const Sequence sequence = make_sequence(cache);
    append(cache, sequence, count_up(0, 6));
    EXPECT_OK(pagedkv_sequence_save(sequence, path_.c_str()));
  }

  static Cache cache_for(const char* model_id) {
    auto options = sized<pagedkv_cache_options>();
    options.model_id = model_id;
    return make_cache({plain_layer()}, options);
  }

  Scratch scratch_;
  std::string path_ = scratch_ / "saved";
};

TEST_F(CRecord, LoadsIntoTheSameModelOnly) {
  const Cache cache = cache_for("weights");
  Sequence loaded;
  ASSERT_OK(pagedkv_cache_load(cache, path_.c_str(), loaded.out()));
  EXPECT_TRUE(agree(append(cache, loaded, {6}), expected_output(count_up(0, 7)), kFloat32Sums));
  EXPECT_TRUE(fails(pagedkv_cache_load(cache, (scratch_ / "absent").c_str(), loaded.out()),
                    "absent", PAGEDKV_IO_ERROR));
  EXPECT_EQ(pagedkv_last_errno(), ENOENT);
  EXPECT_TRUE(fails(pagedkv_cache_load(cache_for("other"), path_.c_str(), loaded.out()), "model_id",
                    PAGEDKV_BAD_RECORD));
  EXPECT_EQ(pagedkv_last_errno(), 0);
}

TEST_F(CRecord, ShowsWhatItHolds) {
  Record record;
  ASSERT_OK(pagedkv_inspect_record(path_.c_str(), record.out()));
  auto info = sized<pagedkv_record_info>();
  ASSERT_OK(pagedkv_record_get_info(record, &info));
  EXPECT_STREQ(info.kind, "sequence");
  EXPECT_STREQ(info.model_id, "weights");
  EXPECT_EQ((Ints{info.version, info.model_id_size, info.length, info.bytes}),
            (Ints{1, 7, 6, std::ssize(read_file(path_))}));

  const char* name = nullptr;
  const char* value = nullptr;
  std::map<std::string, std::string> metadata;
  for (int64_t i = 0; i < info.metadata_count; ++i) {
    ASSERT_OK(pagedkv_record_get_metadata(record, i, &name, &value));
    metadata[name] = value;
  }
  EXPECT_EQ(metadata["length"], "6");
  EXPECT_TRUE(
      fails(pagedkv_record_get_metadata(record, info.metadata_count, &name, &value), "index"));

  auto tensor = sized<pagedkv_record_tensor>();
  std::map<std::string, std::pair<std::string, Ints>> tensors;
  for (int64_t i = 0; i < info.tensor_count; ++i) {
    ASSERT_OK(pagedkv_record_get_tensor(record, i, &tensor));
    tensors[tensor.name] = {tensor.dtype, {tensor.shape, tensor.shape + tensor.ndim}};
  }
  EXPECT_EQ(tensors["layers.0.keys"], std::pair(std::string("F32"), Ints{6, 1, kDim}));
  EXPECT_TRUE(fails(pagedkv_record_get_tensor(record, info.tensor_count, &tensor), "index"));
  EXPECT_TRUE(fails(pagedkv_record_get_tensor(record, -1, &tensor), "index is -1"));
  EXPECT_TRUE(fails(pagedkv_record_get_metadata(record, 0, nullptr, &value), "name is NULL"));
  EXPECT_TRUE(fails(pagedkv_record_get_metadata(record, 0, &name, nullptr), "value is NULL"));
}

TEST_F(CRecord, OnlyVerifyingFindsDamagedData) {
  Record record;
  EXPECT_OK(pagedkv_verify_record(path_.c_str(), nullptr));
  EXPECT_OK(pagedkv_verify_record(path_.c_str(), record.out()));
  EXPECT_NE(record, nullptr);
  std::string bytes = read_file(path_);
  const auto key = static_cast<float>(keys_of({0})[0]);
  bytes.at(bytes.find(reinterpret_cast<const char*>(&key), 0, sizeof key)) ^= 1;
  write_file(path_, bytes);
  EXPECT_OK(pagedkv_inspect_record(path_.c_str(), record.out()));
  EXPECT_TRUE(fails(pagedkv_verify_record(path_.c_str(), nullptr), "saved", PAGEDKV_BAD_RECORD));
  EXPECT_TRUE(
      fails(pagedkv_verify_record(path_.c_str(), record.out()), "saved", PAGEDKV_BAD_RECORD));
}

TEST(CRecordTypes, EachDLPackTypeIsSavedUnderItsOwnName) {
  // The codes of DLPack 1.1, as numbers, since the header at hand may be older.
  const std::pair<DLDataType, const char*> cases[] = {
      {{0, 8, 1}, "I8"},   {{0, 16, 1}, "I16"},     {{0, 32, 1}, "I32"},    {{0, 64, 1}, "I64"},
      {{1, 8, 1}, "U8"},   {{1, 16, 1}, "U16"},     {{1, 32, 1}, "U32"},    {{1, 64, 1}, "U64"},
      {{2, 16, 1}, "F16"}, {{2, 32, 1}, "F32"},     {{2, 64, 1}, "F64"},    {{4, 16, 1}, "BF16"},
      {{6, 8, 1}, "BOOL"}, {{10, 8, 1}, "F8_E4M3"}, {{12, 8, 1}, "F8_E5M2"}};
  std::vector<pagedkv_state> states;
  for (const auto& each : cases)
    states.push_back({sizeof(pagedkv_state), nullptr, 0, each.first, nullptr, 0});
  auto options = sized<pagedkv_cache_options>();
  options.states = states.data();
  options.state_count = std::ssize(states);
  const Cache cache = make_cache({}, options);
  const Sequence sequence = make_sequence(cache);
  const Step step = make_step(cache, sequence, 1);
  int64_t one = 1;
  for (int64_t i = 0; i < options.state_count; ++i) {
    const DLTensor values{&one, {kDLCPU, 0}, 1, cases[i].first, &one, nullptr, 0};
    EXPECT_OK(pagedkv_step_set_state(step, i, &values));
  }
  ASSERT_OK(pagedkv_step_commit(step, nullptr, 0));
  const Scratch scratch;
  ASSERT_OK(pagedkv_sequence_save(sequence, (scratch / "states").c_str()));
  std::map<std::string, std::string> saved;
  for (const auto& tensor : inspect_record(scratch / "states").tensors)
    saved[tensor.name] = tensor.dtype;
  for (int64_t i = 0; i < options.state_count; ++i)
    EXPECT_EQ(saved["states." + std::to_string(i)], cases[i].second);
}

TEST(CBuildInfo, IsThatOfTheLibrary) {
  const BuildInfo expected = build_info();
  auto info = sized<pagedkv_build_info>();
  ASSERT_OK(pagedkv_get_build_info(&info));
  using Names = std::vector<std::string>;
  EXPECT_EQ(info.version, expected.version);
  EXPECT_EQ(info.cpu_target, expected.cpu_target);
  EXPECT_EQ(Names(info.cpu_targets, info.cpu_targets + info.cpu_target_count),
            expected.cpu_targets);
  EXPECT_EQ(Names(info.back_ends, info.back_ends + info.back_end_count), expected.back_ends);
  EXPECT_EQ(info.available_cpus, expected.available_cpus);
  EXPECT_EQ(info.memory_limit, expected.memory_limit);
}

}  // namespace
}  // namespace pagedkv::test::c

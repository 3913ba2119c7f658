#include <sys/wait.h>

#include <cerrno>
#include <csignal>

#include "cache/setups.h"
#include "platform/file_calls.h"
#include "records/fixtures.h"
#include "records/fuzzer.h"

namespace pagedkv::test {
namespace {

Twin load(Harness& harness, const std::filesystem::path& path, const Twin& saved) {
  return {harness.cache().load(path), saved.model, saved.scope_seed};
}

/// Runs `fault` before each call, which fails with the errno that it returns, unless that is 0.
class Faults final : public FileCalls {
 public:
  explicit Faults(std::function<int()> fault) : fault_(std::move(fault)) {
    replace_file_calls(this);
  }
  ~Faults() override { replace_file_calls(nullptr); }

  int open(const char* path, int flags, mode_t mode) override {
    return fails() ? -1 : FileCalls::open(path, flags, mode);
  }
  // Short transfers, as the system may make them.
  ssize_t pread(int descriptor, void* data, size_t size, off_t offset) override {
    return fails() ? -1 : FileCalls::pread(descriptor, data, (size + 1) * 3 / 4, offset);
  }
  ssize_t pwrite(int descriptor, const void* data, size_t size, off_t offset) override {
    return fails() ? -1 : FileCalls::pwrite(descriptor, data, (size + 1) * 3 / 4, offset);
  }
  int fsync(int descriptor) override { return fails() ? -1 : FileCalls::fsync(descriptor); }
  int rename(const char* from, const char* to) override {
    return fails() ? -1 : FileCalls::rename(from, to);
  }

 private:
  bool fails() { return (errno = fault_()) != 0; }

  std::function<int()> fault_;
};

TEST(Save, GoesOnPastTheWindowUnderAnyPageSize) {
  const Scratch scratch;
  for (const bool with_states : {false, true}) {
    Harness source(mixed(with_states, 3));
    Twin saved = source.prefill(iota(150), nullptr, {"tenant"});
    source.run({{.twin = &saved, .tokens = {150, 151}}}, {.per_token = with_states});
    saved.real.save(scratch / "a");
    for (const int64_t page_size : {1, 3, 4, 32, 200}) {
      SCOPED_TRACE(page_size);
      Harness target(mixed(with_states, 3, page_size));
      Twin loaded = load(target, scratch / "a", saved);
      expect_intact(target, loaded);
      expect_intact(target, loaded.fork(150));
      loaded.real.close();
      EXPECT_EQ(target.sequence(iota(160)).length(), 0);
      int64_t hit = 0;
      target.check(target.prefill(iota(160), &hit, {"tenant"}));
      EXPECT_EQ(hit, 152);
      expect_nothing_held(target.cache());
    }
  }
}

TEST(Save, ShowsTheCommittedStateOfASequenceInAStep) {
  const Scratch scratch;
  Harness harness(mixed(true));
  Twin twin = harness.prefill(iota(10));
  const Twin before = twin.fork();
  Forward open = harness.begin({{&twin, 5}});
  open.compute();
  twin.real.save(scratch / "a");
  open.commit();
  expect_intact(harness, load(harness, scratch / "a", before));
}

TEST(Load, SharesTheResidentPrefix) {
  const Scratch scratch;
  Harness harness(plain());
  Twin saved = harness.prefill(iota(42));
  saved.real.save(scratch / "a");
  harness.check(load(harness, scratch / "a", saved));
  const Twin whole = load(harness, scratch / "a", saved);
  EXPECT_EQ(used_pages(harness), 11);

  Harness other(plain());
  const Twin front = other.prefill(join(iota(22), {-1, -2}));
  const Twin loaded = load(other, scratch / "a", saved);
  EXPECT_EQ(used_pages(other), 6 + 6);
  expect_intact(other, loaded);
  expect_intact(other, front);
}

TEST(Load, ThatDoesNotFitChangesNothing) {
  const Scratch scratch;
  Harness source(plain());
  source.filled(41).real.save(scratch / "a");
  Harness target(plain(10));
  target.prefill(iota(20));
  const auto before = figures(target.cache());
  EXPECT_THROW((void)target.cache().load(scratch / "a"), OutOfPages);
  EXPECT_EQ(figures(target.cache()), before);
}

TEST(Load, NoticesEveryChangedOrMissingByteAndEvictsNothing) {
  const Scratch scratch;
  CacheOptions options = recurrent();
  options.memory = 5 * kPageBytes / 2;
  Harness harness(options);
  harness.prefill(iota(9)).real.save(scratch / "good");
  harness.prefill(iota(9, 100));
  const auto before = figures(harness.cache());
  const std::string good = read_file(scratch / "good");
  for (size_t i = 0; i < good.size(); ++i) {
    std::string changed = good;
    changed[i] = static_cast<char>(changed[i] ^ (1 << i % 8));
    for (const std::string& bad : {changed, good.substr(0, i)}) {
      write_file(scratch / "bad", bad);
      ASSERT_THROW((void)harness.cache().load(scratch / "bad"), BadRecord) << i;
      ASSERT_THROW(verify_record(scratch / "bad"), BadRecord) << i;
      ASSERT_EQ(figures(harness.cache()), before) << i;
    }
  }
  EXPECT_EQ(harness.cache().load(scratch / "good").length(), 9);
  EXPECT_GT(harness.cache().stats().evicted_pages, before.back());
}

TEST(Load, SurvivesNonsenseThatHasTheRightChecksums) {
  Random random(1);
  int64_t loaded = 0;
  int64_t refused = 0;
  for (const std::string& seed : fuzzer_seeds()) {
    ASSERT_TRUE(try_record(seed));
    const auto numbers = static_cast<int64_t>(seed.find("\"version\""));
    const auto data = static_cast<int64_t>(seed.find("]}}") + 3);
    for (int round = 0; round < 300; ++round) {
      std::string bytes = seed;
      if (random.one_in(4)) {
        bytes[numbers - random.between(1, 150)] = static_cast<char>('0' + random.between(0, 9));
      } else {
        bytes[(data + random.between(8, 400)) / 8 * 8] = static_cast<char>(random.bits() % 32);
      }
      ++(try_record(with_right_checksums(bytes)) ? loaded : refused);
    }
  }
  EXPECT_GT(loaded, 100);
  EXPECT_GT(refused, 100);
}

TEST(Load, RefusesRangesThatNoSequenceCanHave) {
  const Scratch scratch;
  Harness harness(plain());
  Twin twin = harness.prefill(join(image({1}), image({2, 3})));
  harness.run({{&twin, 3}});
  twin.real.save(scratch / "a");
  const std::string good = read_file(scratch / "a");
  const auto bytes = [](const Indexes& bounds) {
    return std::string(reinterpret_cast<const char*>(bounds.data()),
                       bounds.size() * sizeof(int64_t));
  };
  const auto load_with = [&](const Indexes& bounds) {
    std::string changed = good;
    changed.replace(good.find(bytes({0, 3, 3, 7})), bytes(bounds).size(), bytes(bounds));
    write_file(scratch / "a", with_right_checksums(changed));
    return Cache(harness.options()).load(scratch / "a");
  };
  EXPECT_EQ(load_with({0, 3, 8, 10}).rewind_point(9), 8);
  // In the last, the reusable ids end inside a range.
  for (const Indexes& bounds : {Indexes{-1, 3, 3, 7},
                                {0, 4, 3, 7},
                                {3, 7, 0, 3},
                                {0, 1, 3, 7},
                                {0, 3, 8, 11},
                                {0, 3, 3, 8}}) {
    EXPECT_THROW((void)load_with(bounds), BadRecord) << testing::PrintToString(bounds);
  }
}

TEST(Inspect, TellsWhatARecordHolds) {
  const Scratch scratch;
  CacheOptions options = plain();
  options.model_id = "weights \xff 100%";
  Harness(options).prefill(iota(5)).real.save(scratch / "a");
  const RecordInfo info = inspect_record(scratch / "a");
  EXPECT_EQ(info.version, 1);
  EXPECT_EQ(info.kind, "sequence");
  EXPECT_EQ(info.model_id, options.model_id);
  EXPECT_EQ(info.length, 5);
  EXPECT_EQ(info.bytes, std::ssize(read_file(scratch / "a")));
  const auto keys = std::ranges::find(info.tensors, "layers.1.keys", &RecordInfo::Tensor::name);
  ASSERT_NE(keys, info.tensors.end());
  EXPECT_EQ(keys->dtype, "F16");
  EXPECT_EQ(keys->shape, (Indexes{5, 1, 8}));
  EXPECT_THROW((void)inspect_record(scratch / "absent"), IoError);
}

TEST(Save, ThatFailsAtAnyCallLeavesAWholeRecordAndNothingElse) {
  const Scratch scratch;
  Harness harness(recurrent());
  const Twin old = harness.prefill(iota(3));
  const Twin fresh = harness.prefill(iota(9));
  old.real.save(scratch / "a");
  const auto before = figures(harness.cache());
  int failures = 0;
  for (int at = 0, calls = 1; at <= calls; ++at) {
    int made = 0;
    bool failed = false;
    try {
      const Faults faults([&] { return made++ == at ? ENOSPC : 0; });
      fresh.real.save(scratch / "a");
    } catch (const IoError& error) {
      EXPECT_EQ(error.code(), ENOSPC);
      failed = true;
      ++failures;
    }
    calls = made;
    EXPECT_EQ(figures(harness.cache()), before);
    EXPECT_EQ(scratch.files(), 1);
    const bool replaced = verify_record(scratch / "a").length == 9;
    EXPECT_TRUE(replaced || failed);
    harness.check(load(harness, scratch / "a", replaced ? fresh : old));
    if (replaced) old.real.save(scratch / "a");
  }
  EXPECT_GT(failures, 20);
}

TEST(Load, ThatFailsAtAnyCallChangesNothing) {
  const Scratch scratch;
  Harness(recurrent()).prefill(iota(9)).real.save(scratch / "a");
  Harness harness(recurrent());
  const Twin front = harness.prefill(iota(5));
  const auto before = figures(harness.cache());
  int at = 0;
  for (;; ++at) {
    int calls = 0;
    const Faults faults([&] { return calls++ == at ? EIO : 0; });
    try {
      EXPECT_EQ(harness.cache().load(scratch / "a").length(), 9);
      break;
    } catch (const IoError&) {
      ASSERT_EQ(figures(harness.cache()), before);
    }
  }
  EXPECT_GT(at, 20);
}

TEST(Save, KilledAtAnyMomentLeavesTheOldRecordOrTheNew) {
  const Scratch scratch;
  CacheOptions options = recurrent();
  options.threads = 1;
  Harness harness(options);
  const std::array<Twin, 2> twins = {harness.prefill(iota(30)), harness.prefill(iota(50, 100))};
  twins[0].real.save(scratch / "old");
  twins[1].real.save(scratch / "new");
  int calls = 0;
  {
    const Faults counter([&] { return ++calls, 0; });
    twins[0].real.save(scratch / "a");
  }
  Random random(2);
  std::array<int, 2> outcomes{};
  for (int round = 0; round < 100; ++round) {
    // The child saves the two in turn, and is killed within a few microseconds of a random call.
    const int64_t moment = random.between(0, 2 * calls);
    const auto delay = static_cast<useconds_t>(random.between(1, 200));
    write_file(scratch / "a", read_file(scratch / "old"));
    const pid_t child = fork();
    if (child == 0) {
      Cache cache(options);
      const std::array both = {cache.load(scratch / "new"), cache.load(scratch / "old")};
      int64_t made = 0;
      const Faults killer([&] {
        if (made++ == moment) ualarm(delay, 0);
        return 0;
      });
      std::signal(SIGALRM, [](int) { raise(SIGKILL); });
      for (size_t i = 0;; ++i) both[i % 2].save(scratch / "a");
    }
    int status = 0;
    ASSERT_EQ(waitpid(child, &status, 0), child);
    ASSERT_TRUE(WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL);
    const size_t which = verify_record(scratch / "a").length == 50 ? 1 : 0;
    Harness reader(options);
    reader.check(load(reader, scratch / "a", twins[which]));
    ++outcomes[which];
  }
  EXPECT_GT(std::ranges::min(outcomes), 10);
}

}  // namespace
}  // namespace pagedkv::test

// Live pages past the memory budget.
#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cmath>
#include <csignal>
#include <filesystem>
#include <functional>
#include <limits>
#include <numeric>
#include <thread>

#include "cache/setups.h"
#include "platform/file.h"
#include "platform/file_calls.h"

namespace pagedkv::test {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kUnlimited = std::numeric_limits<int64_t>::max();

/// A disk that fills up at `room` bytes, and shows the spill file that was made last.
class Disk final : public FileCalls {
 public:
  Disk() { replace_file_calls(this); }
  Disk(const Disk&) = delete;
  Disk& operator=(const Disk&) = delete;
  ~Disk() override { replace_file_calls(nullptr); }

  int open(const char* path, int flags, mode_t mode) override {
    if (basic && (flags & O_DIRECTORY) != 0) return refuse(EOPNOTSUPP);
    return file = FileCalls::open(path, flags, mode);
  }
  int fallocate(int descriptor, off_t offset, off_t size) override {
    if (on_growth) on_growth();
    if (basic) return refuse(EOPNOTSUPP);
    if (offset + size <= room) return FileCalls::fallocate(descriptor, offset, size);
    if (offset < room) FileCalls::fallocate(descriptor, offset, room - offset);
    return refuse(ENOSPC);
  }
  ssize_t pwrite(int descriptor, const void* data, size_t size, off_t offset) override {
    if (offset >= room) return refuse(ENOSPC);
    return FileCalls::pwrite(descriptor, data, std::min<size_t>(size, room - offset), offset);
  }

  [[nodiscard]] struct stat status() const {
    struct stat result {};
    EXPECT_EQ(fstat(file, &result), 0);
    return result;
  }

  int64_t room = kUnlimited;
  bool basic = false;  ///< It has neither nameless files nor allocation ahead of writing.
  std::function<void()> on_growth;
  int file = -1;

 private:
  static int refuse(int code) {
    errno = code;
    return -1;
  }
};

class Spilling : public testing::Test {
 protected:
  ~Spilling() override { fs::remove_all(directory); }

  [[nodiscard]] CacheOptions spilling(CacheOptions options, int64_t size = 64 * kMiB) const {
    options.spill = {directory, size};
    return options;
  }

  const fs::path directory = fs::path(testing::TempDir()) / ("spill-" + std::to_string(getpid()));
};

int64_t spilled_pages(Harness& harness) {
  return harness.cache().stats().spilled_bytes / kPageBytes;
}

/// The errno value of the IoError that the step must throw.
int refusal(Harness& harness, const Batch& batch) {
  try {
    (void)harness.begin(batch);
  } catch (const IoError& error) {
    EXPECT_NE(std::string(error.what()).find(harness.options().spill->directory),
              std::string::npos);
    return error.code();
  }
  return 0;
}

/// Runs `body` in a child process, and returns its wait status.
int in_child(const std::function<void()>& body) {
  const pid_t child = fork();
  if (child == 0) {
    alarm(120);  // A hang becomes a failure.
    body();
    _exit(testing::Test::HasFailure() ? 1 : 0);
  }
  int status = -1;
  EXPECT_EQ(waitpid(child, &status, 0), child);
  return status;
}

TEST_F(Spilling, ASequenceGrowsToFourTimesTheMemory) {
  Harness harness(spilling(plain(8)));
  Twin twin = harness.filled(8 * kPageSize);
  EXPECT_EQ(spilled_pages(harness), 0);
  while (twin.length() < 32 * kPageSize) harness.run({{&twin, 1}});
  EXPECT_EQ(used_pages(harness), 8);
  EXPECT_EQ(spilled_pages(harness), 24);
  EXPECT_EQ(harness.cache().stats().free_bytes, 0);
  expect_intact(harness, twin);
  twin.real.close();
  expect_nothing_held(harness.cache());
}

TEST_F(Spilling, CachedPagesGoFirstAndNewPagesReturnToMemory) {
  Harness harness(spilling(plain(8)));
  harness.prefill(iota(3 * kPageSize));
  Twin first = harness.filled(4 * kPageSize);
  Twin second = harness.filled(4 * kPageSize);
  EXPECT_EQ(cached_pages(harness), 0);
  EXPECT_EQ(spilled_pages(harness), 0);
  harness.run({{&second, 2 * kPageSize}});
  first.real.close();
  harness.run({{&second, 3 * kPageSize}});
  EXPECT_EQ(used_pages(harness), 7);
  EXPECT_EQ(spilled_pages(harness), 2);
  expect_intact(harness, second);
}

TEST_F(Spilling, SpilledPagesAreReusedOnlyWhileTheyAreLive) {
  Harness harness(spilling(plain(4)));
  Twin twin = harness.prefill(iota(10 * kPageSize));
  EXPECT_EQ(harness.sequence(iota(100)).length(), 10 * kPageSize);
  twin.real.close();
  EXPECT_EQ(spilled_pages(harness), 0);
  EXPECT_EQ(harness.cache().stats().evicted_pages, 6);
  int64_t hit = 0;
  harness.prefill(iota(100), &hit);
  EXPECT_EQ(hit, 4 * kPageSize);
}

TEST_F(Spilling, EndsAtItsSize) {
  const Disk disk;
  Harness harness(spilling(plain(4), 256 * kPageBytes));
  Twin twin = harness.filled(3);
  const int64_t room = 260 * kPageSize - 3;
  const auto before = figures(harness.cache());
  EXPECT_FALSE(harness.fits({{&twin, room + 1}}));
  EXPECT_THROW((void)harness.begin({{&twin, room + 1}}), OutOfPages);
  EXPECT_TRUE(harness.fits({{&twin, room}}));
  EXPECT_EQ(figures(harness.cache()), before);
  EXPECT_EQ(disk.status().st_size, 0);
  harness.fill({{&twin, room}});
  EXPECT_EQ(disk.status().st_size, 256 * kPageBytes);
  harness.check(twin);
}

TEST_F(Spilling, AFullDiskFailsTheStepAndChangesNothing) {
  for (const bool basic : {false, true}) {
    Disk disk;
    disk.basic = basic;
    disk.room = 300 * kPageBytes;
    Harness harness(spilling(plain(8), kMiB));
    Twin other = harness.prefill(iota(2 * kPageSize));
    Twin twin = harness.filled(20 * kPageSize);
    other.real.close();
    const auto before = figures(harness.cache());
    const int64_t size = disk.status().st_size;
    EXPECT_EQ(refusal(harness, {{&twin, 400 * kPageSize}}), ENOSPC);
    EXPECT_EQ(figures(harness.cache()), before);
    EXPECT_EQ(cached_pages(harness), 2);
    EXPECT_EQ(disk.status().st_size, size);
    harness.run({{&twin, 5 * kPageSize}});

    disk.room = kUnlimited;
    harness.fill({{&twin, 400 * kPageSize}});
    expect_intact(harness, twin);
    EXPECT_GE(disk.status().st_blocks * 512, disk.status().st_size) << "the file has holes";
    EXPECT_TRUE(fs::is_empty(directory));
  }
}

TEST_F(Spilling, AFileSizeLimitIsAnErrorAndNoSignal) {
  const auto body = [&] {
    const rlimit limit{kMiB, kMiB};
    ASSERT_EQ(setrlimit(RLIMIT_FSIZE, &limit), 0);
    Harness harness(spilling(plain(4)));
    Twin twin = harness.filled(100);
    EXPECT_EQ(refusal(harness, {{&twin, kMiB / kPageBytes * kPageSize}}), EFBIG);
    expect_intact(harness, twin);
  };
  EXPECT_EQ(in_child(body), 0);
}

TEST_F(Spilling, OthersGoOnWhileTheFileGrows) {
  Disk disk;
  Harness harness(spilling(plain(4)));
  Twin twin = harness.filled(2 * kPageSize);
  Twin other = harness.sequence();
  disk.on_growth = [&] { std::thread([&] { harness.run({{&other, 2 * kPageSize}}); }).join(); };
  harness.run({{&twin, 3 * kPageSize}});
  EXPECT_EQ(spilled_pages(harness), 3);
  harness.check(other);
}

TEST_F(Spilling, DropCachedGivesTheDiskBack) {
  const Disk disk;
  Harness harness(spilling(plain(4)));
  Twin twin = harness.filled(1004 * kPageSize);
  twin.truncate(260 * kPageSize);
  harness.cache().drop_cached();
  EXPECT_EQ(disk.status().st_size, 256 * kPageBytes);
  expect_intact(harness, twin);
  twin.real.close();
  harness.cache().drop_cached();
  EXPECT_EQ(disk.status().st_size, 0);
}

/// Appends `count` tokens to a layer with one head of 10, and returns their attention.
std::vector<float> attend(Cache& cache, Sequence& sequence, int64_t count) {
  std::vector<float> in(count * 10);
  for (size_t i = 0; i < in.size(); ++i) in[i] = std::sin(static_cast<float>(i));
  std::vector<float> out(in.size());
  const std::vector<int64_t> shape = {count, 1, 10};
  const TensorView rows(in.data(), DType::kFloat32, shape);
  const Append append{&sequence, count};
  Step step = cache.step({&append, 1});
  step.attend(0, rows, rows, rows, {out.data(), DType::kFloat32, shape});
  step.commit();
  return out;
}

TEST_F(Spilling, EveryFormatGivesTheSameBitsUpToTheLastByteOfTheFile) {
  for (const Format format :
       {Format::kFloat32, Format::kFloat16, Format::kBFloat16, Format::kFloat8E4M3,
        Format::kFloat8E5M2, Format::kInt8, Format::kInt4}) {
    for (const int64_t page_size : {3, 32}) {
      CacheOptions options{
          .layers = {{.query_heads = 1, .kv_heads = 1, .head_dim = 10, .format = format}},
          .memory = 16 * kMiB,
          .page_size = page_size};
      Cache roomy(options);
      Sequence resident = roomy.sequence();
      attend(roomy, resident, 1);
      options.memory = roomy.stats().used_bytes;
      resident.truncate(0);
      const int64_t system_page = sysconf(_SC_PAGESIZE);
      const int64_t pages = 1 + system_page / std::gcd(system_page, options.memory);

      const Disk disk;
      Cache cache(spilling(options));
      Sequence spilled = cache.sequence();
      const int64_t length = pages * page_size;
      EXPECT_EQ(attend(cache, spilled, length - 1), attend(roomy, resident, length - 1));
      cache.drop_cached();
      ASSERT_EQ(disk.status().st_size, cache.stats().spilled_bytes);
      EXPECT_EQ(attend(cache, spilled, 1), attend(roomy, resident, 1));
      spilled.truncate(0);
      resident.truncate(0);
      EXPECT_EQ(attend(cache, spilled, length), attend(roomy, resident, length));
    }
  }
}

TEST_F(Spilling, ThreadsGrowAndShrinkTheFileAtOnce) {
  CacheOptions options = spilling(mixed(true, 2), kMiB);
  options.memory = 8'000;
  Harness harness(options);
  std::atomic<int> running = 3;
  const auto work = [&] {
    for (int round = 0; round < 10; ++round) {
      Twin twin = harness.prefill(iota(30 + round));
      expect_intact(harness, twin);
    }
    --running;
  };
  {
    const std::jthread workers[] = {std::jthread(work), std::jthread(work), std::jthread(work)};
    while (running > 0) harness.cache().drop_cached();
  }
  expect_nothing_held(harness.cache());
}

TEST_F(Spilling, AKilledProcessLeavesNoFile) {
  for (const bool basic : {false, true}) {
    const int status = in_child([&] {
      Disk disk;
      disk.basic = basic;
      Harness harness(spilling(plain(4), kMiB));
      const Twin twin = harness.filled(100);
      ASSERT_GT(spilled_pages(harness), 0);
      ASSERT_EQ(disk.status().st_mode & 0077, 0);
      raise(SIGKILL);
    });
    EXPECT_TRUE(WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL);
    EXPECT_TRUE(fs::is_empty(directory));
  }
}

TEST_F(Spilling, AForkedChildCannotTouchItsParentsPages) {
  std::optional<Harness> harness(spilling(plain(4)));
  std::optional<Twin> twin = harness->filled(50);
  const auto body = [&] {
    EXPECT_THROW((void)harness->begin({{&*twin, 1}}), InvalidArgument);
    EXPECT_THROW(harness->cache().drop_cached(), InvalidArgument);
    twin.reset();
    harness.emplace(spilling(plain(4)));
    expect_intact(*harness, harness->prefill(iota(70)));
    harness.reset();
  };
  EXPECT_EQ(in_child(body), 0);
  expect_intact(*harness, *twin);
}

TEST_F(Spilling, TheDiskIsFreedThoughAnotherProcessHoldsTheFile) {
  Disk disk;
  {
    Harness harness(spilling(plain(4)));
    const Twin twin = harness.filled(50);
    disk.file = dup(disk.file);
    EXPECT_GT(disk.status().st_size, 0);
  }
  EXPECT_EQ(disk.status().st_size, 0);
  close(disk.file);
}

TEST_F(Spilling, RefusesBadOptions) {
  for (const int64_t size : {int64_t{-1}, int64_t{0}, kPageBytes - 1, kUnlimited / 8, kUnlimited}) {
    EXPECT_THROW((void)Cache(spilling(plain(), size)), InvalidArgument) << size;
  }
  CacheOptions options = spilling(plain());
  options.device = "external";
  EXPECT_THROW((void)Cache(options), InvalidArgument);
  options.device = "cpu";
  options.spill->directory = "";
  EXPECT_THROW((void)Cache(options), InvalidArgument);
  fs::create_directories(directory);
  options.spill->directory = File::open_or_create(directory / "file").path();
  EXPECT_THROW((void)Cache(options), IoError);
}

}  // namespace
}  // namespace pagedkv::test

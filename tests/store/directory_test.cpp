#include <fcntl.h>
#include <gtest/gtest.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <filesystem>
#include <locale>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "pagedkv/error.h"
#include "pagedkv/store.h"
#include "platform/file.h"
#include "platform/file_calls.h"

namespace pagedkv {
namespace {

namespace fs = std::filesystem;
using Status = Store::Status;

/// Moves 1,000 bytes at a time, and fails one call.
class FailingDisk : public FileCalls {
 public:
  FailingDisk(int calls_left, bool nameless_files) : left_(calls_left), nameless_(nameless_files) {
    replace_file_calls(this);
  }
  ~FailingDisk() override { replace_file_calls(nullptr); }

  bool failed() const { return left_ < 0; }

  int open(const char* path, int flags, mode_t mode) override {
    if (!nameless_ && (flags & O_DIRECTORY) != 0 && (flags & O_RDWR) != 0) {
      errno = EOPNOTSUPP;
      return -1;
    }
    return fails() ? -1 : FileCalls::open(path, flags, mode);
  }
  ssize_t pread(int descriptor, void* data, size_t size, off_t offset) override {
    return fails() ? -1 : FileCalls::pread(descriptor, data, std::min(size, kPiece), offset);
  }
  ssize_t pwrite(int descriptor, const void* data, size_t size, off_t offset) override {
    return fails() ? -1 : FileCalls::pwrite(descriptor, data, std::min(size, kPiece), offset);
  }
  int rename(const char* from, const char* to) override {
    return fails() ? -1 : FileCalls::rename(from, to);
  }
  int close(int descriptor) override {
    FileCalls::close(descriptor);
    return fails() ? -1 : 0;
  }

 private:
  static constexpr size_t kPiece = 1000;

  bool fails() {
    errno = EIO;
    return left_-- == 0;
  }

  int left_;
  bool nameless_;
};

int64_t bytes_of_entries(const fs::path& folder) {
  int64_t bytes = 0;
  for (const auto& file : fs::directory_iterator(folder)) {
    if (file.path().extension() == ".pagedkv") bytes += static_cast<int64_t>(file.file_size());
  }
  return bytes;
}

/// Holds only so many bytes of entries. Like NFS, it may say so only when a file is closed.
class SmallDisk : public FileCalls {
 public:
  SmallDisk(fs::path folder, int64_t capacity, int code, bool at_close)
      : folder_(std::move(folder)), capacity_(capacity), code_(code), at_close_(at_close) {
    replace_file_calls(this);
  }
  ~SmallDisk() override { replace_file_calls(nullptr); }

  ssize_t pwrite(int descriptor, const void* data, size_t size, off_t offset) override {
    const bool is_ledger = size == 16;
    if (is_ledger || bytes_of_entries(folder_) + static_cast<int64_t>(size) <= capacity_) {
      return FileCalls::pwrite(descriptor, data, size, offset);
    }
    lost_ = at_close_;
    errno = code_;
    return at_close_ ? static_cast<ssize_t>(size) : -1;
  }
  int close(int descriptor) override {
    FileCalls::close(descriptor);
    errno = code_;
    return std::exchange(lost_, false) ? -1 : 0;
  }

 private:
  fs::path folder_;
  int64_t capacity_;
  int code_;
  bool at_close_;
  bool lost_ = false;
};

/// Has no locks, and loses every other update of the ledger, as if another writer had undone it.
class DiskWithoutLocks : public FileCalls {
 public:
  explicit DiskWithoutLocks(int code) : code_(code) { replace_file_calls(this); }
  ~DiskWithoutLocks() override { replace_file_calls(nullptr); }

  int flock(int, int) override {
    errno = code_;
    return -1;
  }
  ssize_t pwrite(int descriptor, const void* data, size_t size, off_t offset) override {
    if (size == 16 && ++updates_ % 2 == 0) return 16;
    return FileCalls::pwrite(descriptor, data, size, offset);
  }

 private:
  int code_;
  int updates_ = 0;
};

class DirectoryStoreTest : public testing::Test {
 protected:
  ~DirectoryStoreTest() override { fs::remove_all(folder_); }

  Status put(const std::string& value) {
    const Store::Bytes bytes = std::as_bytes(std::span(value));
    return store_.put(keys_, {&bytes, 1})[0];
  }

  std::optional<std::string> get(size_t room = 10'000) {
    std::string value;
    const auto buffers = [&](size_t, size_t size) {
      value.resize(std::min(size, room));
      return std::as_writable_bytes(std::span(value));
    };
    return store_.get(keys_, buffers)[0] == Status::kOk ? std::optional(value) : std::nullopt;
  }

  const fs::path folder_ = testing::TempDir() + "pagedkv-store-" + std::to_string(::getpid());
  DirectoryStore store_{folder_};
  std::vector<std::string> keys_{"key"};
  const std::string old_ = std::string(2500, 'o');
  const std::string new_ = std::string(3500, 'n');
};

TEST_F(DirectoryStoreTest, AWriteThatFailsAnywhereLeavesTheOldValueAndNoLitter) {
  for (const bool nameless_files : {true, false}) {
    int errors = 0;
    for (int calls = 0;; ++calls) {
      ASSERT_EQ(put(old_), Status::kOk);
      const FailingDisk disk(calls, nameless_files);
      try {
        ASSERT_EQ(put(new_), Status::kOk);
        if (!disk.failed()) break;
        EXPECT_EQ(get(), new_);
      } catch (const IoError& error) {
        ++errors;
        EXPECT_EQ(error.code(), EIO);
        EXPECT_EQ(get(), old_);
      }
      EXPECT_EQ(std::distance(fs::directory_iterator(folder_), {}), 2) << "the entry, the ledger";
    }
    EXPECT_GE(errors, 9);
    EXPECT_EQ(get(), new_);
  }
}

TEST_F(DirectoryStoreTest, AReadThatFailsAnywhereIsNoHit) {
  put(old_);
  for (int calls = 0; calls < 4; ++calls) {  // One to open, three to read.
    const FailingDisk disk(calls, true);
    EXPECT_THROW(get(), IoError);
    EXPECT_EQ(get(), old_);
  }
}

TEST_F(DirectoryStoreTest, WritesUnderALocaleThatGroupsDigits) {
  // As most locales do for a descriptor from 1,000 on.
  struct Grouping : std::numpunct<char> {
    std::string do_grouping() const override { return "\1"; }
  };
  std::vector<File> low_descriptors;
  while (low_descriptors.size() < 10) low_descriptors.push_back(File::nameless(folder_));
  const std::locale before = std::locale::global({std::locale::classic(), new Grouping});
  EXPECT_NO_THROW(put(old_));
  std::locale::global(before);
  EXPECT_EQ(get(), old_);
}

TEST_F(DirectoryStoreTest, OldEntriesMakeRoomOnAFullDisk) {
  constexpr int64_t kValue = 8192;
  for (const auto& [code, at_close] : {std::pair(ENOSPC, false), std::pair(EDQUOT, true)}) {
    fs::remove_all(folder_);
    const SmallDisk disk(folder_, 10 * kValue, code, at_close);
    for (int n = 0; n < 30; ++n) {
      keys_ = {std::to_string(n)};
      const std::string value(kValue, static_cast<char>('A' + n));
      ASSERT_EQ(put(value), Status::kOk);
      ASSERT_EQ(get(), value);
    }
    for (int n = 0; n < 30; ++n) {
      keys_ = {std::to_string(n)};
      if (n < 20 || n >= 22) {
        EXPECT_EQ(store_.contains(keys_)[0], n < 20 ? Status::kMissing : Status::kOk) << n;
      }
    }
    const int64_t before = bytes_of_entries(folder_);
    EXPECT_THROW(put(std::string(11 * kValue, 'x')), IoError);
    EXPECT_EQ(bytes_of_entries(folder_), before) << "what can never fit evicts nothing";
  }
}

TEST_F(DirectoryStoreTest, WorksAndStaysNearItsSizeWithoutLocks) {
  constexpr int64_t kSize = 64 * 4096;
  const std::string value(4096, 'v');
  for (const int code : {ENOLCK, ENOSYS, EOPNOTSUPP}) {
    fs::remove_all(folder_);
    const DiskWithoutLocks disk(code);
    store_ = DirectoryStore(folder_, {.size = kSize});
    for (int n = 0; n < 150; ++n) {
      keys_ = {std::to_string(n)};
      ASSERT_EQ(put(value), Status::kOk);
      ASSERT_LE(bytes_of_entries(folder_), kSize + kSize / 8) << n;
    }
    EXPECT_EQ(get(), value);
  }
}

TEST_F(DirectoryStoreTest, AnEntryThatAnotherMachineDeletesIsAMiss) {
  struct Stale : FileCalls {
    ssize_t pread(int, void*, size_t, off_t) override {
      errno = ESTALE;
      return -1;
    }
  } disk;
  put(old_);
  replace_file_calls(&disk);
  EXPECT_NO_THROW(EXPECT_EQ(get(), std::nullopt));
  replace_file_calls(nullptr);
}

TEST_F(DirectoryStoreTest, AShortBufferDeclinesTheValue) {
  put(old_);
  EXPECT_EQ(get(old_.size() - 1), std::nullopt);
  EXPECT_EQ(get(old_.size()), old_);
}

}  // namespace
}  // namespace pagedkv

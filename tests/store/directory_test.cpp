#include <fcntl.h>
#include <gtest/gtest.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <filesystem>
#include <locale>
#include <optional>
#include <string>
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

 private:
  static constexpr size_t kPiece = 1000;

  bool fails() {
    errno = ENOSPC;
    return left_-- == 0;
  }

  int left_;
  bool nameless_;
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
  const std::vector<std::string> keys_{"key"};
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
        EXPECT_EQ(error.code(), ENOSPC);
        EXPECT_EQ(get(), old_);
      }
      EXPECT_EQ(std::distance(fs::directory_iterator(folder_), {}), 2) << "the entry, the ledger";
    }
    EXPECT_GE(errors, 8);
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

TEST_F(DirectoryStoreTest, AShortBufferDeclinesTheValue) {
  put(old_);
  EXPECT_EQ(get(old_.size() - 1), std::nullopt);
  EXPECT_EQ(get(old_.size()), old_);
}

}  // namespace
}  // namespace pagedkv

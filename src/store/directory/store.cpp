// DirectoryStore. It keeps no state in memory, so any thread or forked child may use it.
#include <cerrno>
#include <chrono>
#include <system_error>

#include "base/check.h"
#include "pagedkv/store.h"
#include "platform/file.h"
#include "store/directory/ledger.h"
#include "store/escape.h"
#include "store/outcomes.h"
#include "store/touch.h"

namespace pagedkv {
namespace {

namespace fs = std::filesystem;
using Status = Store::Status;

constexpr size_t kLongestName = 240;
// Another writer may take the room that was made on a full disk.
constexpr int kAttempts = 4;

/// Distinct keys get distinct names, even where the file system ignores case.
std::string file_name(const std::string& key) {
  const auto plain = [](char c) {
    return (c >= 'a' && c <= 'z') || (c >= '0' && c <= '9') || c == '-' || c == '_';
  };
  std::string name = key.empty() ? "%" : escape(key, plain);
  require(name.size() <= kLongestName, "DirectoryStore: a key of ", key.size(),
          " bytes is too long for a file name; pass a digest of it");
  return name.append(Ledger::kEntrySuffix);
}

/// Marks the files of one call as used, by their modification times. Later keys count as older:
/// they are further into a prompt, and of no use without the earlier ones.
class UseTime {
 public:
  void apply(const File& file, size_t index) const {
    file.set_modified(now_ - std::chrono::nanoseconds(index));
  }

 private:
  std::chrono::system_clock::duration now_ = std::chrono::system_clock::now().time_since_epoch();
};

/// Calls `action(index, path)` for each key. An IoError fails that key alone.
template <class Action>
std::vector<Status> for_each_file(const fs::path& directory, std::span<const std::string> keys,
                                  const Action& action) {
  std::vector<fs::path> paths;
  paths.reserve(keys.size());
  for (const std::string& key : keys) paths.push_back(directory / file_name(key));
  Outcomes outcomes(keys.size());
  for (size_t i = 0; i < keys.size(); ++i) {
    try {
      outcomes.set(i, action(i, paths[i]));
    } catch (const IoError& error) {
      outcomes.note_error(error);
      if (error.code() == ETIMEDOUT) break;  // Each remaining key would wait just as long.
    }
  }
  return std::move(outcomes).finish();
}

}  // namespace

DirectoryStore::DirectoryStore(const fs::path& path, const DirectoryOptions& options)
    : size_(options.size) {
  require(!path.empty() && path.native().find('\0') == std::string::npos,
          "DirectoryStore: path is empty or holds a null character; pass a directory");
  require(size_ >= 2 * Ledger::kBlock, "DirectoryStore: size is ", size_, "; pass at least ",
          2 * Ledger::kBlock, " bytes");
  std::error_code error;
  path_ = fs::absolute(path, error);  // The working directory may change.
  if (error) fail_io("find", path, error.value());
  if (!path_.has_filename()) path_ = path_.parent_path();
  make_private_directory(path_);
  try {
    Ledger(path_, size_).recount();
  } catch (const IoError& failure) {
    // A directory that is full, read-only or locked can still be read, and `put` reports the error.
    if (!is_full_or_read_only(failure.code()) && failure.code() != ETIMEDOUT) throw;
  }
}

std::vector<Status> DirectoryStore::contains(std::span<const std::string> keys) {
  return for_each_file(path_, keys, [](size_t, const fs::path& path) {
    std::error_code error;
    if (fs::exists(fs::status(path, error))) return Status::kOk;
    if (!is_gone(error.value())) fail_io("look for", path, error.value());
    return Status::kMissing;
  });
}

std::vector<Status> BuiltInTouch::directory(DirectoryStore& store,
                                            std::span<const std::string> keys) {
  const UseTime use_time;
  return for_each_file(store.path_, keys, [&](size_t index, const fs::path& path) {
    try {
      use_time.apply(File(path), index);
      return Status::kOk;
    } catch (const IoError& error) {
      if (!is_gone(error.code())) throw;
      return Status::kMissing;
    }
  });
}

std::vector<Status> DirectoryStore::get(std::span<const std::string> keys, const Buffers& buffers) {
  const UseTime use_time;
  return for_each_file(path_, keys, [&](size_t index, const fs::path& path) {
    try {
      const File file(path);
      const auto size = static_cast<size_t>(file.size());
      const std::span<std::byte> buffer = buffers(index, size);
      if (buffer.size() < size) return Status::kFailed;
      file.read(0, buffer.first(size));
      use_time.apply(file, index);
      return Status::kOk;
    } catch (const IoError& error) {
      if (!is_gone(error.code())) throw;
      return Status::kMissing;
    }
  });
}

std::vector<Status> DirectoryStore::put(std::span<const std::string> keys,
                                        std::span<const Bytes> values) {
  require_pairs(keys, values);
  const UseTime use_time;
  return for_each_file(path_, keys, [&](size_t index, const fs::path& path) {
    const Bytes value = values[index];
    if (Ledger::charge(std::ssize(value)) > size_ - Ledger::kBlock) {
      throw IoError(concat("DirectoryStore: a value of ", value.size(), " bytes does not fit in ",
                           "size=", size_, "; pass a greater size"),
                    EFBIG);
    }
    for (int attempt = 1;; ++attempt) {
      try {
        make_private_directory(path_);  // Users may empty a store by deleting its directory.
        NewFile entry(path);
        entry.write(0, value);
        use_time.apply(entry.file(), index);
        Ledger(path_, size_).add(entry);
        return Status::kOk;
      } catch (const IoError& error) {
        if (!is_full(error.code()) || attempt == kAttempts) throw;
        std::error_code ignored;
        if (!fs::is_directory(path_, ignored)) throw;
        if (!Ledger(path_, size_).free_disk_space(std::ssize(value))) throw;
      }
    }
  });
}

}  // namespace pagedkv

#include "store/directory/ledger.h"

#include <algorithm>
#include <array>
#include <cerrno>
#include <chrono>
#include <ctime>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

#include "base/check.h"

namespace pagedkv {
namespace {

namespace fs = std::filesystem;

constexpr std::chrono::seconds kLockWait{5};
constexpr time_t kAbandonedSeconds = 600;

struct Entry {
  std::pair<int64_t, int64_t> used_at;  // Seconds and nanoseconds.
  int64_t charge;
  std::string path;
};

/// Lists the store's entries, and deletes the temporary files that killed writers left behind.
std::vector<Entry> list_entries(const fs::path& directory) {
  std::vector<Entry> entries;
  std::error_code error;
  for (fs::directory_iterator it(directory, error), end; !error && it != end; it.increment(error)) {
    const std::string name = it->path().filename();
    const std::optional<FileStatus> status = regular_file_status(it->path());
    if (!status) continue;
    if (name.ends_with(Ledger::kEntrySuffix)) {
      entries.push_back({status->modified, Ledger::charge(status->size), it->path().native()});
    } else if (name.starts_with(NewFile::kTemporaryPrefix) &&
               status->modified.first < std::time(nullptr) - kAbandonedSeconds) {
      std::error_code ignored;
      fs::remove(it->path(), ignored);
    }
  }
  if (error) fail_io("list", directory, error.value());
  return entries;
}

int64_t total_charge(const std::vector<Entry>& entries) {
  int64_t used = Ledger::kBlock;  // The ledger's own file.
  for (const Entry& entry : entries) used += entry.charge;
  return used;
}

/// Brings `used` down to `limit`. Returns the errno value that explains it if that fails.
int delete_oldest(std::vector<Entry>& entries, int64_t& used, int64_t limit) {
  // Deleting a little more than is needed saves listing a full store for every new entry.
  const int64_t goal = limit - limit / 16;
  std::ranges::sort(entries, {}, &Entry::used_at);
  int refusal = ENOSPC;
  for (const Entry& entry : entries) {
    if (used <= goal) break;
    std::error_code error;
    fs::remove(entry.path, error);  // A file that is already gone is no error.
    if (error) {
      refusal = error.value();
    } else {
      used -= entry.charge;
    }
  }
  return refusal;
}

}  // namespace

int64_t Ledger::charge(int64_t size) { return std::max(kBlock, round_up(size, kBlock)); }

// Each ledger opens the file anew, so the lock also holds between threads.
Ledger::Ledger(const fs::path& directory, int64_t size)
    : file_(File::open_or_create(directory / ".pagedkv-ledger")),
      lock_(file_, kLockWait),
      size_(size) {}

void Ledger::add(NewFile& entry) {
  const int64_t wanted = charge(entry.file().size());
  std::optional<int64_t> used = read();
  const int64_t part = size_ / 16;
  if (!used || *used > size_ - wanted ||
      (!lock_.is_held() && *used / part != (*used + wanted) / part)) {
    used = make_room(wanted);
  }
  write(*used + wanted);  // This comes first, so that a crash cannot leave the count too low.
  entry.commit_without_sync();
}

// The count is followed by its complement, which shows damage.
std::optional<int64_t> Ledger::read() const {
  std::array<int64_t, 2> words{};
  if (file_.size() < int64_t{sizeof words}) return std::nullopt;
  file_.read(0, std::as_writable_bytes(std::span(words)));
  if (words[0] < 0 || words[0] != ~words[1]) return std::nullopt;
  return words[0];
}

void Ledger::write(int64_t used) const {
  const std::array<int64_t, 2> words{used, ~used};
  file_.write(0, std::as_bytes(std::span(words)));
}

int64_t Ledger::make_room(int64_t wanted) const {
  const fs::path directory = file_.path().parent_path();
  std::vector<Entry> entries = list_entries(directory);
  int64_t used = total_charge(entries);
  const int64_t limit = size_ - wanted;
  if (used <= limit) return used;

  const int refusal = delete_oldest(entries, used, limit);
  if (used > limit) fail_io("make room in", directory, refusal);
  return used;
}

bool Ledger::free_disk_space(int64_t size) {
  const fs::path directory = file_.path().parent_path();
  std::vector<Entry> entries = list_entries(directory);
  const int64_t before = total_charge(entries);
  // If the disk claims to have the room, a quota is in the way, of which nothing is known.
  std::error_code unknown;
  const uintmax_t available = fs::space(directory, unknown).available;
  int64_t lacking = charge(size);
  if (std::cmp_less(available, lacking)) lacking -= static_cast<int64_t>(available);
  if (before - kBlock < lacking) return false;

  int64_t used = before;
  delete_oldest(entries, used, before - lacking);
  write(used);
  return used < before;
}

}  // namespace pagedkv

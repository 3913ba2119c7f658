#include "platform/limits.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <fstream>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

namespace pagedkv {
namespace {

using Words = std::vector<std::string>;

Words split_at(std::string_view text, char separator) {
  Words words;
  for (size_t start = 0; start <= text.size();) {
    const size_t stop = std::min(text.find(separator, start), text.size());
    words.emplace_back(text.substr(start, stop - start));
    start = stop + 1;
  }
  return words;
}

bool is_listed(std::string_view comma_separated, std::string_view name) {
  return std::ranges::count(split_at(comma_separated, ','), name) > 0;
}

Words lines_of(const std::filesystem::path& path) {
  Words lines;
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) lines.push_back(line);
  return lines;
}

/// Empty for the two ways to write "no limit", which are "max" and -1.
std::optional<int64_t> positive_number(std::string_view word) {
  int64_t value = 0;
  const char* end = word.data() + word.size();
  if (std::from_chars(word.data(), end, value).ptr != end || value <= 0) return {};
  return value;
}

/// The word with that index in the first line of a file.
std::optional<int64_t> number_in(const std::filesystem::path& path, size_t index = 0) {
  const Words lines = lines_of(path);
  const Words words = lines.empty() ? Words() : split_at(lines[0], ' ');
  return index < words.size() ? positive_number(words[index]) : std::nullopt;
}

/// mountinfo writes a space, a tab, a newline or a backslash as three octal digits after a
/// backslash.
std::string unescaped(std::string_view text) {
  std::string plain;
  for (size_t at = 0; at < text.size(); ++at) {
    unsigned char code = 0;
    const char* digits = text.data() + at + 1;
    const bool escape = text[at] == '\\' && at + 3 < text.size() &&
                        std::from_chars(digits, digits + 3, code, 8).ptr == digits + 3;
    plain += escape ? static_cast<char>(code) : text[at];
    if (escape) at += 3;
  }
  return plain;
}

/// The path of the process's group in the v1 hierarchy of `controller`, or in v2 if that is "".
std::optional<std::filesystem::path> own_group(const Words& memberships,
                                               std::string_view controller) {
  for (const std::string& line : memberships) {
    const Words fields = split_at(line, ':');  // An id, controllers, and a path that may have more.
    if (fields.size() >= 3 && is_listed(fields[1], controller)) {
      return line.substr(fields[0].size() + fields[1].size() + 2);
    }
  }
  return {};
}

/// The folders of the process's groups that may limit `controller`, and of the ancestors in view.
std::vector<std::filesystem::path> group_folders(const std::filesystem::path& root,
                                                 const Words& memberships, const Words& mounts,
                                                 std::string_view controller) {
  std::vector<std::filesystem::path> folders;
  for (const std::string& line : mounts) {
    // Fields 3 and 4 are the group that is mounted, and where. The last three are the file system's
    // type, its source and its options.
    const Words fields = split_at(line, ' ');
    if (fields.size() < 10) continue;
    const std::string& type = fields[fields.size() - 3];
    const bool v2 = type == "cgroup2";
    if (!v2 && (type != "cgroup" || !is_listed(fields.back(), controller))) continue;
    const auto group = own_group(memberships, v2 ? "" : controller);
    if (!group) continue;
    const std::filesystem::path below = group->lexically_relative(unescaped(fields[3]));
    if (below.empty() || *below.begin() == "..") continue;  // This mount shows other groups.
    std::filesystem::path folder =
        root / std::filesystem::path(unescaped(fields[4])).relative_path();
    folders.push_back(folder);
    for (const std::filesystem::path& name : below) {
      if (name != ".") folders.push_back(folder /= name);
    }
  }
  return folders;
}

void tighten(std::optional<int64_t>& limit, std::optional<int64_t> other) {
  if (other && (!limit || *other < *limit)) limit = other;
}

std::optional<int64_t> whole_cpus(std::optional<int64_t> quota, std::optional<int64_t> period) {
  if (!quota || !period) return {};
  return (*quota - 1) / *period + 1;
}

/// In v1 this also covers the ancestors that a container's mount hides.
std::optional<int64_t> inherited_memory_limit(const std::filesystem::path& folder) {
  constexpr std::string_view kName = "hierarchical_memory_limit ";
  for (const std::string_view line : lines_of(folder / "memory.stat")) {
    if (line.starts_with(kName)) return positive_number(line.substr(kName.size()));
  }
  return {};
}

int64_t allowed_cpus() {
#ifdef __linux__
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) return CPU_COUNT(&allowed);
#endif
  return std::max(1U, std::thread::hardware_concurrency());
}

}  // namespace

CgroupLimits cgroup_limits(const std::filesystem::path& root) {
  const Words memberships = lines_of(root / "proc/self/cgroup");
  const Words mounts = lines_of(root / "proc/self/mountinfo");
  CgroupLimits limits;
  for (const auto& folder : group_folders(root, memberships, mounts, "cpu")) {
    tighten(limits.cpus,
            whole_cpus(number_in(folder / "cpu.max"), number_in(folder / "cpu.max", 1)));
    tighten(limits.cpus, whole_cpus(number_in(folder / "cpu.cfs_quota_us"),
                                    number_in(folder / "cpu.cfs_period_us")));
  }
  for (const auto& folder : group_folders(root, memberships, mounts, "memory")) {
    tighten(limits.memory, number_in(folder / "memory.max"));
    if (const auto v1 = number_in(folder / "memory.limit_in_bytes")) {
      tighten(limits.memory, v1);
      tighten(limits.memory, inherited_memory_limit(folder));
    }
  }
  return limits;
}

int64_t available_cpus() {
  const int64_t allowed = allowed_cpus();
  return std::min(allowed, cgroup_limits().cpus.value_or(allowed));
}

int64_t memory_limit() {
  const int64_t physical = int64_t{sysconf(_SC_PHYS_PAGES)} * sysconf(_SC_PAGESIZE);
  return std::min(physical, cgroup_limits().memory.value_or(physical));
}

}  // namespace pagedkv

#include <algorithm>
#include <cerrno>
#include <system_error>
#include <vector>

#include "commands.h"
#include "pagedkv/error.h"
#include "pagedkv/record.h"

namespace pagedkv::cli {
namespace {

namespace fs = std::filesystem;

/// Leaves out hidden files: a store's count of its size, and entries still being written.
std::vector<fs::path> files_in(const fs::path& directory) {
  std::vector<fs::path> files;
  std::error_code error;
  for (fs::directory_iterator it(directory, error), end; !error && it != end; it.increment(error)) {
    std::error_code unknown;  // Any error comes up again when the file is read.
    const bool hidden = it->path().filename().native().starts_with('.');
    if (!hidden && !it->is_directory(unknown)) files.push_back(it->path());
  }
  if (error) throw IoError("cannot list " + directory.native() + ": " + error.message());
  std::ranges::sort(files);
  return files;
}

}  // namespace

Report verify(const fs::path& path) {
  std::error_code unknown;
  const bool directory = fs::is_directory(path, unknown);
  int64_t intact = 0;
  int64_t bytes = 0;
  List problems;
  ExitCode exit_code = kSuccess;
  for (const fs::path& file : directory ? files_in(path) : std::vector{path}) {
    try {
      bytes += verify_record(file).bytes;
      ++intact;
    } catch (const BadRecord& error) {
      problems.emplace_back(Fields{{"file", file.filename().native()}, {"problem", error.what()}});
      exit_code = kFailure;
    } catch (const IoError& error) {
      if (!directory) throw;
      if (error.code() == ENOENT) continue;  // A store in use has just evicted it.
      problems.emplace_back(Fields{{"file", file.filename().native()}, {"problem", error.what()}});
      if (exit_code == kSuccess) exit_code = kUnreadable;
    }
  }
  return {Fields{{"path", path.native()},
                 {"sound_records", intact},
                 {"sound_bytes", bytes},
                 {"problems", problems}},
          exit_code};
}

}  // namespace pagedkv::cli

#include "system.h"

#include <sys/stat.h>
#include <unistd.h>

namespace pagedkv::cli {

bool is_terminal(std::FILE* file) { return isatty(fileno(file)) != 0; }

int64_t size_of_file(std::FILE* file) {
  struct stat status {};
  return fstat(fileno(file), &status) == 0 && S_ISREG(status.st_mode) ? status.st_size : 0;
}

}  // namespace pagedkv::cli

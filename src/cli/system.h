// What the command needs of the operating system and the standard library does not offer.
#pragma once

#include <cstdint>
#include <cstdio>

namespace pagedkv::cli {

bool is_terminal(std::FILE* file);

/// 0 if the size is not known, as for a pipe.
int64_t size_of_file(std::FILE* file);

}  // namespace pagedkv::cli

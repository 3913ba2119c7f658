// Text from a file must not steer the terminal that shows it. The characters that can are the C0
// and C1 controls, the line and paragraph separators, and those that change the direction of text.
#pragma once

#include <string>
#include <string_view>

namespace pagedkv::cli {

/// With "?" for each such character, and for each byte that is not part of valid UTF-8.
std::string masked(std::string_view text);

/// With an escape for each such character inside the strings of `json`, which keep their values.
/// `json` is valid UTF-8.
std::string escaped(std::string_view json);

}  // namespace pagedkv::cli

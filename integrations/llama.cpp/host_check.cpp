#include "host_check.h"

#include <string_view>

#include "ggml-impl.h"

namespace pagedkv::llama {
namespace {

/// Git abbreviates a hash to varying lengths, and adds "-dirty" even for a file that was only
/// touched. Neither should refuse a back end that was built from the right tree.
bool is_same_commit(std::string_view a, std::string_view b) {
  a = a.substr(0, a.find('-'));
  b = b.substr(0, b.find('-'));
  return !a.empty() && !b.empty() && (a.starts_with(b) || b.starts_with(a));
}

}  // namespace

bool is_the_expected_host() {
  const bool same_source = std::string_view(ggml_version()) == BUILT_FOR_VERSION &&
                           is_same_commit(ggml_commit(), BUILT_FOR_COMMIT);
  // A tree from an archive has no commit, and two such trees can have the same version.
  if (same_source && std::string_view(ggml_op_name(GGML_OP_FLASH_ATTN_EXT)) == "FLASH_ATTN_EXT") {
    return true;
  }
  GGML_LOG_ERROR(
      "pagedkv: not loaded, because it was built for ggml %s (commit %s), and this is ggml %s "
      "(commit %s)%s. Build it again from the source tree of this llama.cpp.\n",
      BUILT_FOR_VERSION, BUILT_FOR_COMMIT, ggml_version(), ggml_commit(),
      same_source ? " with other operators" : "");
  return false;
}

void warn_if_untested() {
  constexpr const char* kTested = "1.0.0";
  if (std::string_view(ggml_version()) == kTested) return;
  GGML_LOG_WARN("pagedkv: ggml %s has not been tested with this back end; ggml %s has.\n",
                ggml_version(), kTested);
}

}  // namespace pagedkv::llama

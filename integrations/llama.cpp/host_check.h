// Compares the ggml that has loaded this back end with the one that it was built for.
#pragma once

namespace pagedkv::llama {

/// If the two differ, it logs how and returns false. Operators are numbered anew between commits
/// that have the same `GGML_BACKEND_API_VERSION`, so the loader's own check is not enough.
bool is_the_expected_host();

/// Logs a warning if the back end's tests have not run with this version of ggml.
void warn_if_untested();

}  // namespace pagedkv::llama

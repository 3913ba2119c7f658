#include "status_log.h"

#include <cstdio>

#include "ggml-impl.h"
#include "pagedkv/build_info.h"

namespace pagedkv::llama {
namespace {

/// As in "0-3, 7".
std::string list_runs(const std::set<int64_t>& numbers) {
  std::string text;
  for (const int64_t number : numbers) {
    if (!numbers.contains(number - 1)) {
      text.append(text.empty() ? "" : ", ").append(std::to_string(number));
    } else if (!numbers.contains(number + 1)) {
      text.append("-").append(std::to_string(number));
    }
  }
  return text;
}

}  // namespace

void StatusLog::assigned(const FlashAttention& node) {
  if (announced_) return;
  // llama.cpp's names are like "Qcur-7". For a quantized cache it rotates the query by a product
  // that has no name. The cache's own name would not do, since layers may share one.
  for (const ggml_tensor* query = &node.q; query != nullptr;
       query = query->src[query->op == GGML_OP_MUL_MAT ? 1 : 0]) {
    // NOLINTNEXTLINE(bugprone-unchecked-string-to-number-conversion): nine digits always fit.
    if (int layer = 0; std::sscanf(query->name, "%*[^-]-%9d", &layer) == 1) {
      layers_.insert(layer);
      return;
    }
  }
}

void StatusLog::computed() {
  if (announced_) return;
  announced_ = true;
  const BuildInfo build = build_info();
  const std::string layers = layers_.empty() ? "" : " in layers " + list_runs(layers_);
  // llama.cpp's programs hide a library's messages of any lower level.
  GGML_LOG_WARN("pagedkv: active. Version %s computes attention%s, with %s.\n",
                build.version.c_str(), layers.c_str(), build.cpu_target.c_str());
}

void StatusLog::left_to_ggml(const std::string& reason) {
  if (!reasons_.insert(reason).second) return;
  GGML_LOG_WARN("pagedkv: ggml computes an attention layer itself, because %s.\n", reason.c_str());
}

}  // namespace pagedkv::llama

// What replay knows of Transformers' model types. tests/python/test_replay_model_types.py checks it
// against the caches that those models fill.
#pragma once

#include <string_view>

#include "config.h"

namespace pagedkv::cli {

/// In place of a default: the setting follows from the others, unless the config gives it.
inline constexpr int kFree = 0;
/// In place of a default: the setting follows from the others, and the model has no field for it.
inline constexpr int kTied = -1;

/// Model types with the same defaults, which are what a config means by leaving a field out.
struct ModelType {
  std::string_view names;  // With spaces between them.
  int layers = kFree;
  int hidden_size = kFree;
  int query_heads = kFree;
  int kv_heads = kFree;  // It follows as `query_heads`.
  int head_dim = kFree;  // It follows as `hidden_size` / `query_heads`.
  void (*rewrite)(Config&) = nullptr;
  const char* more = "{}";  // The defaults of its other fields, as JSON.

  [[nodiscard]] InputJson defaults() const;
};

/// The type of the config's text model, or null if it is not known. Refuses a type that is known to
/// keep something other than keys and values for each token.
const ModelType* identify(const Config& config);

/// Whether `name` is one of `words`, which have spaces between them.
bool is_among(std::string_view name, std::string_view words);

}  // namespace pagedkv::cli

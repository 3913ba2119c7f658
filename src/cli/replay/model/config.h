#pragma once

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <set>
#include <string>
#include <utility>

#include "../parse.h"

namespace pagedkv::cli {

/// The names that models give to one setting. The first is Transformers' own.
using Names = std::initializer_list<const char*>;

inline constexpr Names kLayerCount = {"num_hidden_layers", "n_layer", "n_layers", "num_layers"};
inline constexpr Names kHiddenSize = {"hidden_size", "n_embd", "d_model", "n_embed"};
inline constexpr Names kQueryHeads = {"num_attention_heads", "n_head", "n_heads", "num_heads",
                                      "attention_heads"};
inline constexpr Names kKvHeads = {
    "num_key_value_heads", "num_kv_heads", "multi_query_group_num", "n_head_kv",
    "n_kv_heads",          "kv_n_heads",   "num_query_groups",      "num_attention_groups"};
inline constexpr Names kHeadDim = {"head_dim", "kv_channels", "attention_head_dim", "head_size",
                                   "dim_head", "d_head",      "attention_head_size"};

/// Whether Python would take a value other than a string as true.
inline bool is_set(const InputJson& value) {
  return !value.empty() && value != false && value != 0;
}

/// The settings of a text model, from a Transformers config.json.
class Config {
 public:
  static constexpr int64_t kMaxSize = 1 << 16;

  /// `path` is the file or its folder. Errors: InvalidArgument; IoError.
  explicit Config(std::string path);

  /// The text model's `model_type`, and the whole file's. Each is empty if it is not given.
  [[nodiscard]] const std::string& text_type() const { return text_type_; }
  [[nodiscard]] const std::string& file_type() const { return file_type_; }
  [[nodiscard]] bool nested() const { return nested_; }

  /// Gives the values of fields that are left out. A field that is null does not get its default.
  void set_defaults(InputJson defaults) { defaults_ = std::move(defaults); }
  [[nodiscard]] bool has_default(const char* name) const { return defaults_.contains(name); }
  [[nodiscard]] const std::set<std::string>& defaults_used() const { return defaults_used_; }

  /// Lets the fields around a nested text model stand in for those that it lacks.
  void inherit_outer_fields();

  /// Makes the getters see a layer's entry of `per_layer_config` first. Null ends that.
  void set_layer(const InputJson* overrides) { layer_ = overrides; }

  /// The first of `names` that has a value, or else the default of the first, or else null.
  const InputJson* find(Names names);
  bool flag(const char* name);
  /// From 1 to `kMaxSize`. It may be 0 only if `otherwise` is.
  int64_t size(Names names, std::optional<int64_t> otherwise = {});
  /// A list with an entry for each layer, or null.
  const InputJson* layer_list(const char* name);
  [[nodiscard]] std::optional<std::string> dtype() const;

  [[nodiscard]] const InputJson& fields() const { return fields_; }
  void set(const char* name, InputJson value) { fields_[name] = std::move(value); }
  void erase(Names names);

  /// Throws InvalidArgument for a model that cannot be sized, and names the way round.
  [[noreturn]] void refuse(const std::string& cause) const;

 private:
  std::string path_;
  std::string text_type_;
  std::string file_type_;
  bool nested_ = false;
  InputJson fields_;
  InputJson outer_ = InputJson::object();
  InputJson defaults_ = InputJson::object();
  std::set<std::string> defaults_used_;
  const InputJson* layer_ = nullptr;
};

}  // namespace pagedkv::cli

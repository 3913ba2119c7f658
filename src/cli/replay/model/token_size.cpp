#include "token_size.h"

#include <algorithm>
#include <charconv>
#include <map>
#include <optional>
#include <string_view>
#include <tuple>
#include <utility>

#include "base/format.h"
#include "config.h"
#include "families.h"
#include "pagedkv/error.h"
#include "types.h"

namespace pagedkv::cli {
namespace {

constexpr std::string_view kRecurrentFields =
    "attn_layer_indices attn_layer_period attn_type_list conv_L_cache full_attention_interval "
    "hybrid_override_pattern layer_group_size linear_attn_config linear_conv_kernel_dim lru_width "
    "mamba_d_conv mamba_d_state mb_per_layer ssm_cfg ssm_state_size state_size";
constexpr std::string_view kRecurrentLayers =
    "conv hybrid hybrid_sliding linear_attention mamba recurrent";
constexpr std::string_view kPlainLayers =
    "attention chunked_attention full_attention global local sliding_attention";
constexpr std::string_view kIndexedLayers =
    "deepseek_sparse_attention indexed_attention minimax_m3_sparse";
constexpr std::string_view kEmptyLayers = "mlp moe";

/// Fields that change what is stored. One that is set and has not been accounted for is a refusal.
constexpr std::string_view kTellingFields =
    "H_cycles block_configs compress_rates compress_ratios cross_attention_layers global_head_dim "
    "hybrid_layer_pattern index_head_dim indexer_head_dim is_encoder_decoder kv_lora_rank "
    "kv_sharing_modes kv_source_layers loop_num mixer_types multi_query multi_query_attention "
    "n_recurrent_loops num_global_key_value_heads num_key_value_heads_per_layer "
    "num_kv_shared_layers num_loops num_swa_key_value_heads sparse_attention_config "
    "swa_kv_lora_rank total_ut_steps use_cla zero_expert_num";

/// What a layer stores for a token: rows of keys, and of values unless `value_dim` is 0.
struct Rows {
  enum Kind : uint8_t { kHeads, kLatent, kIndexer };
  Kind kind = kHeads;
  int64_t heads = 1;
  int64_t key_dim = 0;
  int64_t value_dim = 0;

  bool operator<(const Rows& other) const {
    return std::tie(kind, heads, key_dim, value_dim) <
           std::tie(other.kind, other.heads, other.key_dim, other.value_dim);
  }

  [[nodiscard]] int64_t bytes(Format format) const {
    return heads *
           (row_bytes(format, key_dim) + (value_dim > 0 ? row_bytes(format, value_dim) : 0));
  }

  [[nodiscard]] std::string text() const {
    const std::string key = std::to_string(key_dim);
    if (kind != kHeads) return (kind == kLatent ? "a latent of " : "an indexer key of ") + key;
    return std::to_string(heads) + " KV heads x (" + key + " + " + std::to_string(value_dim) + ")";
  }
};

/// Reads the layers of a config that is written in the common fields.
class LayerCounter {
 public:
  /// `type` is null if it is not known.
  LayerCounter(Config& config, const ModelType* type) : config_(config), type_(type) {}

  /// The number of layers that store each kind of rows.
  std::map<Rows, int64_t> count() {
    const InputJson* types = layer_types();
    const InputJson* indexers = config_.layer_list("indexer_types");
    const int64_t layers = config_.size(kLayerCount);
    const std::vector<const InputJson*> overrides = layer_overrides(layers);
    const int64_t shared = optional_size("num_kv_shared_layers");
    std::map<Rows, int64_t> counts;
    for (int64_t i = 0; i < layers - shared; ++i) {
      const std::string type = types != nullptr ? (*types)[i].get<std::string>() : "";
      if (is_among(type, kEmptyLayers)) continue;
      config_.set_layer(overrides[i]);
      ++counts[attention_rows(type)];
      if (is_among(type, kIndexedLayers) && (indexers == nullptr || (*indexers)[i] != "shared")) {
        if (!config_.has_default("index_head_dim"))
          config_.refuse("has an indexer of an unknown kind");
        ++counts[{.kind = Rows::kIndexer, .key_dim = config_.size({"index_head_dim"})}];
      }
    }
    config_.set_layer(nullptr);
    check_accounted_for(config_.fields());
    if (counts.empty()) config_.refuse("has no layer that stores keys");
    return counts;
  }

 private:
  /// A known type reads only the fields that it has a default for.
  [[nodiscard]] bool reads(const char* name) const {
    if (type_ != nullptr) return config_.has_default(name);
    return is_among(name, "kv_lora_rank num_kv_shared_layers v_head_dim");
  }

  int64_t optional_size(const char* name) { return reads(name) ? config_.size({name}, 0) : 0; }

  void check_accounted_for(const InputJson& fields) const {
    for (const auto& [name, value] : fields.items()) {
      if (is_among(name, kTellingFields) && is_set(value) && !reads(name.c_str())) {
        config_.refuse("has " + name + ", which replay cannot size for this model type");
      }
    }
  }

  /// Null if they are not given, or are all plain attention in a list of another length.
  const InputJson* layer_types() {
    for (const auto& [name, value] : config_.fields().items()) {
      if (!is_among(name, kRecurrentFields) || value.is_null()) continue;
      // MiniMax-M2 kept this list from its forerunner, with 1 for full attention.
      if (name == "attn_type_list" && std::count(value.begin(), value.end(), 0) == 0) continue;
      config_.refuse("has recurrent layers (" + name + "), whose states replay cannot size");
    }
    const char* name =
        config_.find({"layer_types"}) != nullptr ? "layer_types" : "layers_block_type";
    const InputJson* types = config_.find({name});
    if (types == nullptr) return nullptr;
    bool plain = types->is_array();
    for (const InputJson& entry : *types) {
      const std::string type = entry.is_string() ? entry.get<std::string>() : "";
      if (is_among(type, kPlainLayers)) continue;
      plain = false;
      if (is_among(type, kRecurrentLayers)) {
        config_.refuse("has recurrent layers (" + type + "), whose states replay cannot size");
      }
      if (!is_among(type, kIndexedLayers) && !is_among(type, kEmptyLayers)) {
        config_.refuse("has a layer of type " + describe(entry) + ", which replay cannot size");
      }
    }
    if (plain && std::cmp_not_equal(types->size(), config_.size(kLayerCount))) return nullptr;
    return config_.layer_list(name);
  }

  /// For each layer, its entry of per_layer_config, or null.
  std::vector<const InputJson*> layer_overrides(int64_t layers) {
    std::vector<const InputJson*> overrides(layers);
    const InputJson* entries = config_.find({"per_layer_config"});
    if (entries == nullptr) return overrides;
    for (const auto& [key, fields] : entries->items()) {
      size_t index = overrides.size();
      const char* end = key.data() + key.size();
      if (std::from_chars(key.data(), end, index).ptr != end || index >= overrides.size() ||
          !fields.is_object()) {
        config_.refuse("has a per_layer_config whose entry " + describe(key) +
                       " is not the fields of one of its layers");
      }
      if (fields.contains("skip") && !fields["skip"].empty()) {
        config_.refuse("skips parts of layer " + std::to_string(index) +
                       " in its per_layer_config");
      }
      check_accounted_for(fields);
      overrides[index] = &fields;
    }
    return overrides;
  }

  Rows attention_rows(const std::string& layer_type) {
    if (reads("kv_lora_rank") && (type_ != nullptr || config_.find({"kv_lora_rank"}) != nullptr)) {
      return {.kind = Rows::kLatent,
              .key_dim = config_.size({"kv_lora_rank"}) + config_.size({"qk_rope_head_dim"}, 0)};
    }
    const auto given = [&](const char* name, int ModelType::*setting) {
      return (type_ == nullptr || type_->*setting != kTied) && config_.find({name}) != nullptr;
    };
    Rows rows;
    rows.heads = given("num_key_value_heads", &ModelType::kv_heads)
                     ? config_.size({"num_key_value_heads"})
                     : config_.size(kQueryHeads);
    rows.key_dim = given("head_dim", &ModelType::head_dim)
                       ? config_.size({"head_dim"})
                       : config_.size(kHiddenSize) / config_.size(kQueryHeads);
    if (rows.key_dim == 0) config_.refuse("has a hidden_size below its num_attention_heads");
    rows.value_dim =
        reads("v_head_dim") ? config_.size({"v_head_dim"}, rows.key_dim) : rows.key_dim;

    check_agreement(kKvHeads, rows.heads);
    check_agreement(kHeadDim, rows.key_dim);
    check_agreement({"v_head_dim"}, rows.value_dim);
    if (layer_type != "full_attention") {
      check_agreement({"swa_num_key_value_heads"}, rows.heads);
      check_agreement({"swa_head_dim"}, rows.key_dim);
      check_agreement({"swa_v_head_dim"}, rows.value_dim);
    }
    return rows;
  }

  /// Transformers ignores a field that the type does not have, but the model's own code may read
  /// it. So there is no telling which of the two sizes is meant.
  void check_agreement(Names names, int64_t size) {
    for (const char* name : names) {
      const InputJson* field = config_.find({name});
      if (field != nullptr && *field != size) {
        config_.refuse(std::string("has ") + name + "=" + describe(*field) +
                       ", but its type and its other fields make that " + std::to_string(size));
      }
    }
  }

  Config& config_;
  const ModelType* type_;
};

Format choose_format(const Config& config, std::string name, std::vector<std::string>& warnings) {
  if (name.empty() && !config.dtype()) {
    warnings.emplace_back(
        "the config names no dtype, so float16 is assumed; --format sets another");
  }
  if (name.empty()) name = config.dtype().value_or("float16");
  if (const std::optional<Format> format = parse_format(name)) return *format;
  throw InvalidArgument("the format is \"" + excerpt(name) + "\"; give --format one of " +
                        format_names("", ", "));
}

std::string unknown_type_warning(const Config& config) {
  const std::string& name = config.text_type().empty() ? config.file_type() : config.text_type();
  return (name.empty() ? "the config has no model_type"
                       : "replay does not know the model type " + describe(name)) +
         ", so the bytes per token assume ordinary attention; if they are wrong, give"
         " --bytes-per-token";
}

}  // namespace

TokenSize size_from_model(const std::string& path, const std::string& format_name) {
  Config config(path);
  TokenSize size;
  const ModelType* type = identify(config);
  if (type == nullptr) {
    size.warnings.push_back(unknown_type_warning(config));
    config.inherit_outer_fields();
    family::other_names(config);
  } else {
    config.set_defaults(type->defaults());
    if (type->rewrite != nullptr) type->rewrite(config);
  }
  family::block_configs(config);
  const std::map<Rows, int64_t> counts = LayerCounter(config, type).count();
  const Format format = choose_format(config, format_name, size.warnings);
  for (const auto& [rows, layers] : counts) {
    size.bytes += layers * rows.bytes(format);
    size.basis +=
        (size.basis.empty() ? "" : " + ") + std::to_string(layers) + " layers x " + rows.text();
  }
  size.basis += std::string(", in ") + format_info(format).name;
  const char* separator = "; the model type's defaults gave ";
  for (const std::string& name : config.defaults_used()) {
    size.basis += std::exchange(separator, ", ") + name;
  }
  return size;
}

}  // namespace pagedkv::cli

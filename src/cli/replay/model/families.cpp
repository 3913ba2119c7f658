#include "families.h"

#include <algorithm>
#include <functional>
#include <string>
#include <utility>

#include "config.h"

namespace pagedkv::cli::family {
namespace {

constexpr const char* kFull = "full_attention";
constexpr const char* kSliding = "sliding_attention";
constexpr const char* kIndexed = "indexed_attention";

using EntryOfLayer = std::function<const char*(int64_t)>;

void set_list(Config& config, const char* name, const EntryOfLayer& entry) {
  InputJson list = InputJson::array();
  for (int64_t i = 0, layers = config.size(kLayerCount); i < layers; ++i) list.push_back(entry(i));
  config.set(name, std::move(list));
}

/// The config's list, which is made from `entry` if it has none.
const InputJson& list_or(Config& config, const char* name, const EntryOfLayer& entry) {
  if (config.find({name}) == nullptr) set_list(config, name, entry);
  return *config.layer_list(name);
}

/// Gives `fields` to the layers of a type, unless the config has its own `per_layer_config`.
void override_layers(Config& config, const char* type, const InputJson& fields) {
  if (config.fields().contains("per_layer_config")) return;
  const InputJson& types = *config.layer_list("layer_types");
  InputJson layers = InputJson::object();
  for (size_t i = 0; i < types.size(); ++i) {
    if (types[i] == type) layers[std::to_string(i)] = fields;
  }
  config.set("per_layer_config", std::move(layers));
}

/// Null if `object` is none, or lacks the field.
const InputJson& member(const InputJson* object, const char* name) {
  static const InputJson none;
  return object != nullptr && object->contains(name) ? (*object)[name] : none;
}

}  // namespace

void other_names(Config& config) {
  if (config.find({"multi_query_attention"}) != nullptr) {
    // ChatGLM leaves the number of groups in its config even where it has none.
    if (!config.flag("multi_query_attention")) {
      config.erase({"multi_query_group_num"});
    } else if (config.find(kKvHeads) == nullptr) {
      config.set("num_key_value_heads", 1);
    }
  }
  const InputJson* attention = config.find({"attn_config"});
  if ((config.flag("multi_query") && !config.flag("new_decoder_architecture")) ||
      member(attention, "attn_type") == "multiquery_attention") {
    config.erase(kKvHeads);
    config.set("num_key_value_heads", 1);
  } else if (const InputJson& heads = member(attention, "kv_n_heads"); !heads.is_null()) {
    config.set("kv_n_heads", heads);
  }
  for (const Names& names : {kKvHeads, kHeadDim}) {
    if (config.find(names) != nullptr) config.set(*names.begin(), config.size(names));
  }
  config.erase({"multi_query", "multi_query_attention", "attn_config"});
}

void decoder(Config& config) {
  // Under the usual names, such a config gives the sizes of its encoder.
  const auto take = [&](Names usual, Names own) {
    config.erase(usual);
    if (config.find(own) != nullptr) config.set(*usual.begin(), config.size(own));
  };
  take(kLayerCount, {"decoder_layers", "num_decoder_layers"});
  take(kQueryHeads, {"decoder_attention_heads", "num_decoder_attention_heads"});
  config.erase({"is_encoder_decoder"});
}

void block_configs(Config& config) {
  const InputJson* blocks = config.layer_list("block_configs");
  if (blocks == nullptr) return;
  if (config.find({"per_layer_config"}) != nullptr) {
    config.refuse("has both block_configs and per_layer_config");
  }
  const int64_t query_heads = config.size(kQueryHeads);
  InputJson types = InputJson::array();
  InputJson layers = InputJson::object();
  for (const InputJson& block : *blocks) {
    const std::string index = std::to_string(types.size());
    const InputJson& attention = member(&block, "attention");
    if (member(&attention, "no_op") == true || member(&attention, "replace_with_linear") == true) {
      types.push_back("mlp");
      continue;
    }
    config.set_layer(&attention);
    const int64_t group = config.size({"n_heads_in_group"}, 0);
    const bool recurrent = config.find({"mamba"}) != nullptr;
    config.set_layer(nullptr);
    if (group == 0 || query_heads % group != 0 || recurrent) {
      config.refuse("has a block_configs[" + index + "] that gives no number of KV heads");
    }
    types.push_back(kFull);
    layers[index] = {{"num_key_value_heads", query_heads / group}};
  }
  config.set("layer_types", std::move(types));
  config.set("per_layer_config", std::move(layers));
  config.erase({"block_configs"});
}

void deepseek_v32(Config& config) {
  list_or(config, "layer_types", [](int64_t) { return kIndexed; });
}

void dory(Config& config) {
  // A saved config counts each layer's attention and its MLP as two layers.
  const InputJson* types = config.layer_list("layer_types");
  const int64_t parts = types != nullptr && std::count(types->begin(), types->end(), "mlp") ? 2 : 1;
  const int64_t layers = config.size(kLayerCount) / parts;
  const int64_t looped = layers - config.size({"n_input_layers"}, 0) / parts -
                         config.size({"n_output_layers"}, 0) / parts;
  if (looped < 0) config.refuse("has more n_input_layers and n_output_layers than layers");
  const bool once = member(&config.fields(), "recurrent_kv_cache_mode") == "last_loop";
  const int64_t loops = once ? 1 : config.size({"n_recurrent_loops"});
  config.set("num_hidden_layers", layers + looped * (loops - 1));
  config.erase({"layer_types", "n_recurrent_loops"});
}

void dots3(Config& config) {
  const bool windows = config.flag("use_sliding_window");
  const InputJson types = list_or(config, "layer_types", [&](int64_t i) {
    return !windows || i < 2 || i % 4 == 1 ? kIndexed : kSliding;
  });
  if (config.find({"use_dsa"}) != nullptr || !config.fields().contains("per_layer_config")) {
    const char* full =
        config.find({"use_dsa"}) == nullptr || config.flag("use_dsa") ? kIndexed : kFull;
    set_list(config, "layer_types",
             [&](int64_t i) { return types[i] == kSliding ? kSliding : full; });
  }
  const int64_t rope =
      config.size({"swa_head_dim"}, 256) - config.size({"swa_qk_nope_head_dim"}, 192);
  override_layers(config, kSliding,
                  {{"kv_lora_rank", config.size({"swa_kv_lora_rank"}, 1024)},
                   {"qk_rope_head_dim", config.size({"swa_qk_rope_head_dim"}, rope)}});
  config.erase({"swa_kv_lora_rank"});
}

void falcon(Config& config) {
  // Transformers works num_key_value_heads out from these, so one that is given must agree.
  config.set("num_kv_heads", config.size({"num_kv_heads"}, config.size(kQueryHeads)));
  other_names(config);
}

void gemma4(Config& config) {
  InputJson types =
      list_or(config, "layer_types", [](int64_t i) { return i % 6 == 5 ? kFull : kSliding; });
  types.back() = kFull;
  config.set("layer_types", std::move(types));
  if (!config.fields().contains("per_layer_config")) {
    InputJson full = {{"head_dim", config.size({"global_head_dim"})}};
    if (config.flag("attention_k_eq_v") && config.find({"num_global_key_value_heads"}) != nullptr) {
      full["num_key_value_heads"] = config.size({"num_global_key_value_heads"});
    }
    override_layers(config, kFull, full);
  }
  config.erase({"global_head_dim", "num_global_key_value_heads"});
}

void glm_dsa(Config& config) {
  deepseek_v32(config);
  const InputJson* pattern = config.find({"index_topk_pattern"});
  if (pattern != nullptr && config.find({"indexer_types"}) == nullptr) {
    InputJson list = pattern->is_string() ? InputJson::array() : *pattern;
    const std::string letters = pattern->is_string() ? pattern->get<std::string>() : "";
    for (const char letter : letters.substr(0, Config::kMaxSize + 1)) {
      list.push_back(letter == 'F' ? "full" : "shared");
    }
    config.set("indexer_types", std::move(list));
  }
  const int64_t period = std::max<int64_t>(config.size({"index_topk_freq"}, 0), 1);
  const int64_t offset = config.size({"index_skip_topk_offset"}, 0);
  list_or(config, "indexer_types", [&](int64_t i) {
    return std::max<int64_t>(i - offset + 1, 0) % period == 0 ? "full" : "shared";
  });
}

void hrm(Config& config) {
  // A saved config has counted the cycles already.
  if (config.find({"num_layers_per_stack"}) == nullptr) {
    config.set("num_hidden_layers", config.size(kLayerCount) * config.size({"H_cycles"}) *
                                        (config.size({"L_cycles"}) + 1));
  }
  config.erase({"H_cycles"});
}

void hy_v4(Config& config) {
  deepseek_v32(config);
  list_or(config, "indexer_types",
          [](int64_t i) { return i == 0 || i % 4 == 1 ? "full" : "shared"; });
}

void longcat(Config& config) {
  // Each of num_layers has two attentions, and num_hidden_layers counts both.
  if (config.find({"num_hidden_layers"}) == nullptr) {
    config.set("num_hidden_layers", 2 * config.size({"num_layers"}));
  }
  config.erase({"zero_expert_num"});
}

void mimo(Config& config) {
  const InputJson& types = list_or(
      config, "layer_types", [](int64_t i) { return i == 0 || i % 6 == 5 ? kFull : kSliding; });
  // Transformers ignores the pattern that the model's own code reads.
  if (const InputJson* pattern = config.layer_list("hybrid_layer_pattern")) {
    for (size_t i = 0; i < types.size(); ++i) {
      if (((*pattern)[i] == 1) != (types[i] == kSliding)) {
        config.refuse("has a hybrid_layer_pattern that differs from its layer_types");
      }
    }
  }
  override_layers(config, kSliding, {{"num_key_value_heads", 2 * config.size(kKvHeads)}});
  config.erase({"hybrid_layer_pattern"});
}

void minimax_m3(Config& config) {
  const InputJson* sparse = config.find({"sparse_attention_config"});
  if (const InputJson& dim = member(sparse, "sparse_index_dim"); !dim.is_null()) {
    config.set("index_head_dim", dim);
  }
  config.set("sparse_attention_freq", member(sparse, "sparse_attention_freq"));
  if (const InputJson* indexed = config.layer_list("sparse_attention_freq")) {
    list_or(config, "layer_types",
            [&](int64_t i) { return is_set((*indexed)[i]) ? kIndexed : kFull; });
  }
  config.erase({"sparse_attention_config"});
}

void mllama(Config& config) {
  // These layers attend to the image, and store nothing for a token of text.
  const InputJson* crossing = config.find({"cross_attention_layers"});
  InputJson types(config.size(kLayerCount), kFull);
  for (const InputJson& index :
       crossing != nullptr ? *crossing : InputJson{3, 8, 13, 18, 23, 28, 33, 38}) {
    if (!index.is_number_integer())
      config.refuse("has " + describe(index) + " in cross_attention_layers");
    if (index.get<size_t>() < types.size()) types[index.get<size_t>()] = "mlp";
  }
  config.set("layer_types", std::move(types));
  config.erase({"cross_attention_layers"});
}

void mpt(Config& config) {
  // Transformers ignores the KV heads that the model's own code reads here.
  const InputJson* attention = config.find({"attn_config"});
  const InputJson& heads = member(attention, "kv_n_heads");
  if (member(attention, "attn_type") == "multiquery_attention" ||
      (!heads.is_null() && heads != config.size(kQueryHeads))) {
    config.refuse("has fewer KV heads in its attn_config than Transformers gives this type");
  }
}

}  // namespace pagedkv::cli::family

// Models whose config says in a way of its own what their layers store. Each function rewrites such
// a config in the common fields: num_hidden_layers, num_key_value_heads, head_dim, layer_types,
// indexer_types and per_layer_config. It erases the fields that it has accounted for.
#pragma once

namespace pagedkv::cli {

class Config;

namespace family {

/// Any of the names for KV heads and their size, and the flags for a single KV head.
void other_names(Config& config);
/// The decoder of an encoder-decoder model.
void decoder(Config& config);
/// NVIDIA's `block_configs`, in which a layer may have fewer KV heads, or no attention.
void block_configs(Config& config);

void deepseek_v32(Config& config);
void dory(Config& config);
void dots3(Config& config);
void falcon(Config& config);
void gemma4(Config& config);
void glm_dsa(Config& config);
void hrm(Config& config);
void hy_v4(Config& config);
void longcat(Config& config);
void mimo(Config& config);
void minimax_m3(Config& config);
void mllama(Config& config);
void mpt(Config& config);

}  // namespace family
}  // namespace pagedkv::cli

#include "types.h"

#include <algorithm>
#include <array>
#include <string>
#include <utility>

#include "families.h"

namespace pagedkv::cli {
namespace {

// clang-format off
constexpr auto kModelTypes = std::to_array<ModelType>({
    // The defaults of: layers, hidden size, query heads, KV heads, head size.
    {"afmoe",                              32, 2048,  16, kFree,   128},
    {"apertus apertus1p5_text aria_text flex_olmo granite granitemoe granitemoe_swa "
     "granitemoeshared hunyuan_v1_dense hunyuan_v1_moe hyperclovax llama moshi olmo olmo2 "
     "olmo3",                              32, 4096,  32, kFree, kFree},
    {"arcee",                              32, 2560,  32, kFree, kFree},
    {"beam",                               52, 5120,  48,     8,   128},
    {"bert big_bird camembert data2vec-text ernie gpt-sw3 gpt2 opt roberta "
     "roberta-prelayernorm roc_bert roformer xlm-roberta xmod",
                                           12,  768,  12, kTied, kTied},
    {"bert-generation biogpt megatron-bert xglm",
                                           24, 1024,  16, kTied, kTied},
    {"bitnet",                             30, 2560,  20,     5, kFree},
    {"bloom",                               2,   64,   8, kTied, kTied},
    {"codegen gptj",                       28, 4096,  16, kTied, kTied},
    {"cohere cohere2 cohere_compass_text", 40, 8192,  64, kFree, kFree},
    {"cohere2_moe",                        40, 8192,  64, kFree,   128},
    {"ctrl",                               48, 1280,  16, kTied, kTied},
    {"cwm",                                64, 6144,  48,     8,   128},
    {"diffllama",                          16, 2048,  32, kFree, kFree},
    {"doge",                               32, 1024,   8, kFree, kFree},
    {"dots1",                              62, 4608,  32,    32, kFree},
    {"electra",                            12,  256,   4, kTied, kTied},
    {"ergo",                               64, 8192,  64,     8, kTied},
    {"ernie4_5",                           18, 1024,  16,     2,   128},
    {"ernie4_5_moe ernie4_5_vl_moe_text",  28, 2560,  20,     4, kFree},
    {"exaone4 exaone_moe qwen2",           32, 4096,  32,    32, kFree},
    {"flint",                              49, 2048,  32,     4,   128},
    {"gemma",                              28, 3072,  16,    16,   256},
    {"gemma2 gemma3_text vaultgemma",      26, 2304,   8,     4,   256},
    {"git",                                 6,  768,  12, kTied, kTied},
    {"glm glm4",                           40, 4096,  32,     2,   128},
    {"glm4_moe glm4v_moe_text",            46, 4096,  96,     8, kFree},
    {"glm4v_text",                         40, 4096,  32,     2, kFree},
    {"gpt_neo",                            24, 2048,  16, kTied, kTied},
    {"gpt_neox",                           44, 6144,  64, kTied, kTied},
    {"gpt_neox_japanese",                  32, 2560,  32, kTied, kTied},
    {"gpt_oss",                            36, 2880,  64,     8,    64},
    {"granite_swa",                        24, 2560,  20,     4, kFree},
    {"helium",                             24, 2560,  20,    20,   128},
    {"hy_v3",                              80, 4096,  64,     8,   128},
    {"internlm3",                          48, 4096,  32,     2,   128},
    {"iquestcoder",                        80, 5120,  40,     8,   128},
    {"jais2",                              32, 3328,  26, kFree, kFree},
    {"kolibri1",                           50, 2560,  48,     4,   128},
    {"laguna",                             40, 2048,  48,     8,   128},
    {"llama4_text",                        48, 5120,  40,     8,   128},
    {"mellum",                             28, 2304,  32,     4,   128},
    {"minicpm5_moe",                       28, 2048,  32,     2,   128},
    {"minimax_m2",                         62, 3072,  48,     8,   128},
    {"emu3_text_model exaone ministral mistral mixtral phimoe",
                                           32, 4096,  32,     8, kFree},
    {"ministral3",                         34, 4096,  32,     8,   128},
    {"modernbert-decoder",                 22,  768,  12, kTied, kTied},
    {"nanochat",                           12,  768,   6, kFree, kFree},
    {"nemotron",                           32, 6144,  48, kFree, kFree},
    {"olmoe",                              16, 2048,  16, kFree, kFree},
    {"param2moe",                          21, 2048,  32,     8,    64},
    {"persimmon",                          36, 4096,  64, kTied, kTied},
    {"phi",                                24, 2048,  32, kFree, kFree},
    {"phi3",                               32, 3072,  32, kFree, kFree},
    {"phi4_multimodal",                    32, 3072,  32,     8, kFree},
    {"qwen2_5_omni_text",                  28, 3584,  28,     4, kFree},
    {"qwen2_moe qwen3_vl_moe_text",        24, 2048,  16,    16, kFree},
    {"qwen2_vl_text qwen2_5_vl_text",      80, 8192,  64,     8, kFree},
    {"qwen3 qwen3_vl_text",                32, 4096,  32,    32,   128},
    {"qwen3_moe",                          24, 2048,  32,     4, kFree},
    {"qwen3_omni_moe_text",                28, 2048,  28,     4, kFree},
    {"rembert",                            32, 1152,  18, kTied, kTied},
    {"sarvam_moe",                         19, 4096,  64,     4,    64},
    {"seed_oss",                           64, 4096,  80,     8,   128},
    {"smollm3",                            36, 2048,  16,     4, kFree},
    {"solar_open",                         48, 4096,  64,     8,   128},
    {"stablelm",                           32, 2560,  32,    32, kTied},
    {"starcoder2",                         30, 3072,  24,     2, kFree},
    {"xlm-roberta-xl",                     36, 2560,  32, kTied, kTied},

    // Decoders of encoder-decoder models.
    {"bart marian mbart mvp pegasus prophetnet trocr",
                                           12, 1024,  16, kTied, kTied, family::decoder},
    {"bigbird_pegasus",                    16, 1024,  16, kTied, kTied, family::decoder},
    {"blenderbot",                         24, 2560,  32, kTied, kTied, family::decoder},
    {"blenderbot-small",                    8,  512,  16, kTied, kTied, family::decoder},
    {"plbart",                              6,  768,  12, kTied, kTied, family::decoder},
    {"whisper",                             4,  384,   6, kTied, kTied, family::decoder},

    // Models with fields of their own.
    {"cpmant",                             48, 4096,  32, kTied,   128, family::other_names,
     R"({"dim_head": 128})"},
    {"dbrx",                               24, 2048,  16,     1, kTied, family::other_names,
     R"({"kv_n_heads": 1})"},
    {"dory",                               36, 2560,  16,     4,   256, family::dory,
     R"({"n_input_layers": 8, "n_output_layers": 8, "n_recurrent_loops": 2})"},
    {"falcon",                             32, 4544,  71, kFree, kTied, family::falcon,
     R"({"multi_query": true})"},
    {"gemma3n_text",                       35, 2048,   8,     2,   256, nullptr,
     R"({"num_kv_shared_layers": 15})"},
    {"gemma4_text gemma4_unified_text",    30, 2304,   8,     4,   256, family::gemma4,
     R"({"num_kv_shared_layers": 0, "global_head_dim": 512})"},
    {"gpt_bigcode",                        12,  768,  12, kFree, kTied, family::falcon,
     R"({"multi_query": true})"},
    {"hrm_text",                           16, 1536,  12, kTied,   128, family::hrm,
     R"({"H_cycles": 2, "L_cycles": 3})"},
    {"jetmoe",                             12, 2048,  32,    16,   128, family::other_names},
    {"mimo_v2_flash",                      48, 4096,  64,     4,   192, family::mimo,
     R"({"v_head_dim": 128})"},
    {"minimax_m3_vl_text",                 60, 6144,  64,     4,   128, family::minimax_m3,
     R"({"index_head_dim": 128})"},
    {"mllama_text_model",                  40, 4096,  32,     8, kTied, family::mllama},
    {"mpt",                                24, 2048,  16, kTied, kTied, family::mpt},
});

/// Types with latent attention (MLA), whose heads make no difference to what is stored.
constexpr auto kLatentTypes = std::to_array<ModelType>({
    {.names = "axk1 deepseek_v3", .layers = 61,
     .more = R"({"kv_lora_rank": 512, "qk_rope_head_dim": 64})"},
    {.names = "axk2", .layers = 48, .rewrite = family::deepseek_v32,
     .more = R"({"kv_lora_rank": 128, "qk_rope_head_dim": 32, "index_head_dim": 128})"},
    {.names = "deepseek_v2 sarvam_mla youtu", .layers = 32,
     .more = R"({"kv_lora_rank": 512, "qk_rope_head_dim": 64})"},
    {.names = "deepseek_v32", .layers = 61, .rewrite = family::deepseek_v32,
     .more = R"({"kv_lora_rank": 512, "qk_rope_head_dim": 64, "index_head_dim": 128})"},
    {.names = "dots3_note_text", .layers = 46, .rewrite = family::dots3,
     .more = R"({"kv_lora_rank": 512, "qk_rope_head_dim": 64, "index_head_dim": 128,
                 "use_sliding_window": true})"},
    {.names = "glm4_moe_lite", .layers = 47,
     .more = R"({"kv_lora_rank": 512, "qk_rope_head_dim": 64})"},
    {.names = "glm_moe_dsa", .layers = 78, .rewrite = family::glm_dsa,
     .more = R"({"kv_lora_rank": 512, "qk_rope_head_dim": 64, "index_head_dim": 128,
                 "index_skip_topk_offset": 2})"},
    {.names = "hy_v4", .layers = 34, .rewrite = family::hy_v4,
     .more = R"({"kv_lora_rank": 512, "qk_rope_head_dim": 64, "index_head_dim": 128})"},
    {.names = "longcat_flash", .rewrite = family::longcat,
     .more = R"({"kv_lora_rank": 512, "qk_rope_head_dim": 64, "num_layers": 28})"},
    {.names = "minicpm3", .layers = 62,
     .more = R"({"kv_lora_rank": 256, "qk_rope_head_dim": 32})"},
    {.names = "mistral4", .layers = 36,
     .more = R"({"kv_lora_rank": 256, "qk_rope_head_dim": 64})"},
});
// clang-format on

/// Multimodal types, each with the type of its text model where its text_config names none.
constexpr auto kTextTypes = std::to_array<std::pair<std::string_view, std::string_view>>({
    {"aya_vision cohere2_vision", "cohere2"},
    {"emu3", "emu3_text_model"},
    {"fuyu", "persimmon"},
    {"glm46v", "glm4v_text"},
    {"got_ocr2 internvl llava_onevision", "qwen2"},
    {"idefics2 mistral3", "mistral"},
    {"idefics3 llava llava_next llava_next_video smolvlm video_llava vipllava", "llama"},
    {"kimi_k25", "deepseek_v3"},
    {"mllama", "mllama_text_model"},
    {"moss_transcribe_diarize", "qwen3"},
    {"paligemma", "gemma"},
    {"shieldgemma2", "gemma3_text"},
});

/// Without a text_config, these do not get the defaults of their text model's type.
constexpr std::string_view kWithOwnDefaults = "got_ocr2 mistral3 moss_transcribe_diarize paligemma";

constexpr auto kRefusedTypes = std::to_array<std::pair<std::string_view, const char*>>({
    {"bailing_hybrid bamba falcon_h1 falcon_mamba granitemoehybrid inkling2_loop_text "
     "inkling2_text inkling_text jamba kimi_linear lara_mini lfm2 lfm2_moe lfm3 mamba "
     "mamba2 minimax nemotron_h olmo_hybrid qwen3_5_moe_text qwen3_5_text qwen3_next "
     "qwen4_exp_text qwen4_moe_text qwen4_text recurrent_gemma rwkv xlstm zamba zamba2 zaya",
     "has recurrent layers, whose states replay cannot size"},
    {"deepseek_v4 kolibri1_1", "pools or shares its keys in a way that replay cannot size"},
    {"blt gemma4_assistant gemma4_unified_assistant musicgen musicgen_melody openai-gpt "
     "reformer xlm xlnet",
     "has no cache of keys and values for each token of text"},
});

const ModelType* find_type(std::string_view name) {
  const auto named = [&](const ModelType& type) { return is_among(name, type.names); };
  if (const auto* type = std::ranges::find_if(kModelTypes, named); type != kModelTypes.end()) {
    return type;
  }
  const auto* type = std::ranges::find_if(kLatentTypes, named);
  return type != kLatentTypes.end() ? type : nullptr;
}

}  // namespace

bool is_among(std::string_view name, std::string_view words) {
  while (!words.empty()) {
    const std::string_view word = words.substr(0, words.find(' '));
    if (word == name) return true;
    words.remove_prefix(std::min(word.size() + 1, words.size()));
  }
  return false;
}

InputJson ModelType::defaults() const {
  InputJson fields = InputJson::parse(more);
  for (const auto& [setting, value] : {std::pair{kLayerCount, layers},
                                       {kHiddenSize, hidden_size},
                                       {kQueryHeads, query_heads},
                                       {kKvHeads, kv_heads},
                                       {kHeadDim, head_dim}}) {
    if (value > 0) fields[*setting.begin()] = value;
  }
  return fields;
}

const ModelType* identify(const Config& config) {
  for (const auto& [names, cause] : kRefusedTypes) {
    for (const std::string& name : {config.file_type(), config.text_type()}) {
      if (is_among(name, names) || is_among(name + "_text", names)) {
        config.refuse("is of type " + name + ", which " + cause);
      }
    }
  }
  const std::string& name = config.text_type().empty() ? config.file_type() : config.text_type();
  if (!config.nested() && is_among(name, kWithOwnDefaults)) return nullptr;
  for (const auto& [names, text_type] : kTextTypes) {
    if (is_among(name, names)) return find_type(text_type);
  }
  // Most multimodal types are named as their text model is, without its ending.
  if (const ModelType* type = find_type(name + "_text")) return type;
  // The fields of a nested model that names no type need not be those of the file's type.
  return config.nested() && config.text_type().empty() ? nullptr : find_type(name);
}

}  // namespace pagedkv::cli

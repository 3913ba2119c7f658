#include "model_config.h"

#include <filesystem>
#include <initializer_list>
#include <optional>
#include <string_view>
#include <utility>

#include "../json.h"
#include "base/format.h"
#include "lines.h"
#include "pagedkv/error.h"

namespace pagedkv::cli {
namespace {

using Names = std::initializer_list<const char*>;

/// Python writes NaN and Infinity, which are not JSON. Each becomes a number of the same length, so
/// that the columns in error messages stay right. Strings are left as they are.
void replace_non_finite(std::string& text) {
  using Replacement = std::pair<std::string_view, std::string_view>;
  bool in_string = false;
  for (size_t at = 0; at < text.size(); ++at) {
    if (text[at] == '"') in_string = !in_string;
    if (in_string) {
      if (text[at] == '\\') ++at;
      continue;
    }
    for (const auto& [word, number] : {Replacement{"Infinity", "1.00e300"}, {"NaN", "0.5"}}) {
      if (text.compare(at, word.size(), word) == 0) text.replace(at, word.size(), number);
    }
  }
}

/// The file as JSON text. Blank lines are put back, so that the parser's line numbers are right.
std::string read_text(const std::string& path) {
  std::string text;
  LineReader lines(path);
  int64_t number = 1;
  for (std::string line; lines.next(line) && text.size() < LineReader::kMaxLineMiB << 20;) {
    text.append(lines.number() - number, '\n').append(line);
    number = lines.number();
  }
  replace_non_finite(text);
  return text;
}

/// The settings of the text model, each under any of the names that models give it.
class Config {
 public:
  explicit Config(std::string path) : path_(std::move(path)) {
    std::error_code ignored;
    if (std::filesystem::is_directory(path_, ignored)) path_ += "/config.json";
    const std::string text = read_text(path_);
    if (text.empty()) refuse("is empty; give the model's config.json");
    try {
      all_ = Json::parse(text);
    } catch (const Json::exception& error) {
      const std::string_view what = error.what();
      refuse("is not valid JSON: " + excerpt(what.substr(what.find(' ') + 1)));
    }
    if (!all_.is_object()) refuse("is not a JSON object; give the model's config.json");
    for (const char* name : {"text_config", "llm_config", "language_config"}) {
      if (all_.contains(name) && all_[name].is_object()) text_ = &all_[name];
    }
  }
  Config(const Config&) = delete;
  Config& operator=(const Config&) = delete;

  /// Null if it is missing.
  [[nodiscard]] const Json* find(Names names) const {
    for (const char* name : names) {
      for (const Json* object : {text_, &all_}) {
        const auto field = object->find(name);
        if (field != object->end() && !field->is_null()) return &*field;
      }
    }
    return nullptr;
  }

  [[nodiscard]] bool flag(const char* name) const {
    const Json* field = find({name});
    return field != nullptr && *field == true;
  }

  [[nodiscard]] int64_t size(Names names, std::optional<int64_t> otherwise = {}) const {
    const Json* field = find(names);
    const std::string name = *names.begin();
    if (field == nullptr && otherwise) return *otherwise;
    if (field == nullptr) refuse("has no " + name + "; add it, or use --capacity-blocks");
    if (!field->is_number_unsigned() || *field > 1 << 16 || (*field == 0 && otherwise != 0)) {
      refuse("has a " + name + " that is not an integer from 1 to 65536; use --capacity-blocks");
    }
    return field->get<int64_t>();
  }

  [[noreturn]] void refuse(const std::string& cause) const {
    throw InvalidArgument("--model: " + path_ + " " + cause);
  }

 private:
  std::string path_;
  Json all_;
  const Json* text_ = &all_;
};

void check_attention_only(const Config& config) {
  bool recurrent = config.find({"mamba_d_state", "ssm_state_size", "state_size", "conv_L_cache",
                                "linear_conv_kernel_dim", "lru_width"}) != nullptr;
  if (const Json* types = config.find({"layer_types", "layers_block_type"})) {
    for (const Json& type : *types) {
      recurrent |=
          type == "linear_attention" || type == "mamba" || type == "conv" || type == "hybrid";
    }
  }
  if (recurrent) {
    config.refuse("has recurrent layers, whose states replay cannot size; use --capacity-blocks");
  }
}

Format format_of(const Config& config, std::string name) {
  if (name.empty()) {
    const Json* dtype = config.find({"dtype", "torch_dtype"});
    name = dtype != nullptr && dtype->is_string() ? dtype->get<std::string>() : "float16";
  }
  if (const std::optional<Format> format = parse_format(name)) return *format;
  throw InvalidArgument("the format is \"" + name + "\"; give --format one of " +
                        format_names("", ", "));
}

Layer layer_of(const Config& config) {
  Layer layer;
  layer.query_heads = config.size({"num_attention_heads", "n_head", "n_heads"});
  if (config.find({"kv_lora_rank"}) != nullptr) {
    layer.latent = true;
    layer.kv_heads = 1;
    layer.value_dim = config.size({"kv_lora_rank"});
    layer.head_dim = *layer.value_dim + config.size({"qk_rope_head_dim"}, 0);
    return layer;
  }
  const bool one_head = config.flag("multi_query") && !config.flag("new_decoder_architecture");
  layer.kv_heads =
      one_head ? 1
               : config.size({"num_key_value_heads", "num_kv_heads", "multi_query_group_num"},
                             layer.query_heads);
  layer.head_dim = config.find({"head_dim", "kv_channels"}) != nullptr
                       ? config.size({"head_dim", "kv_channels"})
                       : config.size({"hidden_size", "n_embd", "d_model"}) / layer.query_heads;
  layer.value_dim = config.size({"v_head_dim"}, layer.head_dim);
  return layer;
}

}  // namespace

std::vector<Layer> read_model_config(const std::string& path, const std::string& format) {
  const Config config(path);
  check_attention_only(config);
  const int64_t count = config.size({"num_hidden_layers", "n_layer", "n_layers", "num_layers"}) -
                        config.size({"num_kv_shared_layers"}, 0);
  if (count < 1) config.refuse("has no layer that stores keys; check num_kv_shared_layers");
  Layer layer = layer_of(config);
  layer.format = format_of(config, format);
  std::vector<Layer> layers(count, layer);
  return layers;
}

}  // namespace pagedkv::cli

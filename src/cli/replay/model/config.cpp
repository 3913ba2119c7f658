#include "config.h"

#include <algorithm>
#include <filesystem>
#include <string_view>
#include <utility>

#include "../lines.h"
#include "pagedkv/error.h"

namespace pagedkv::cli {
namespace {

/// Python writes NaN and Infinity, which are not JSON. Each becomes a number of the same length, so
/// that the columns in error messages stay right.
void replace_non_finite(std::string& text) {
  using Replacement = std::pair<std::string_view, std::string_view>;
  visit_outside_strings(text, [&](size_t at) {
    if (text[at] != 'I' && text[at] != 'N') return true;
    for (const auto& [word, number] : {Replacement{"Infinity", "1.00e300"}, {"NaN", "0.5"}}) {
      if (text.compare(at, word.size(), word) == 0) std::ranges::copy(number, &text[at]);
    }
    return true;
  });
}

InputJson read_object(const std::string& path) {
  const auto bad_file = [&](const std::string& cause) {
    return InvalidArgument("--model: " + path + " " + cause);
  };
  std::string text;
  if (!LineReader(path).read_all(text)) {
    throw bad_file("is larger than the limit of " + std::to_string(LineReader::kMaxMiB) +
                   " MiB; give the model's config.json");
  }
  if (text.find_first_not_of(" \t\n") == std::string::npos) {
    throw bad_file("is empty; give the model's config.json");
  }
  if (const std::optional<size_t> at = find_too_deep(text)) {
    const auto line = 1 + std::ranges::count(std::string_view(text).substr(0, *at), '\n');
    throw bad_file("has, in line " + std::to_string(line) + ", " + too_deep_message());
  }
  replace_non_finite(text);
  InputJson object;
  try {
    object = InputJson::parse(text);
  } catch (const InputJson::exception& error) {
    const std::string_view what = error.what();
    throw bad_file("is not valid JSON: " + excerpt(what.substr(what.find(' ') + 1)));
  }
  if (!object.is_object()) throw bad_file("is not a JSON object; give the model's config.json");
  return object;
}

std::string text_field(const InputJson& object, const char* name) {
  const auto field = object.find(name);
  return field != object.end() && field->is_string() ? field->get<std::string>() : "";
}

}  // namespace

Config::Config(std::string path) : path_(std::move(path)) {
  if (std::error_code ignored; std::filesystem::is_directory(path_, ignored)) {
    path_ += "/config.json";
  }
  fields_ = read_object(path_);
  file_type_ = text_field(fields_, "model_type");
  // Qwen's Omni models have their text_config inside their thinker_config.
  for (const char* name : {"thinker_config", "language_config", "llm_config", "text_config"}) {
    const auto field = fields_.find(name);
    if (field == fields_.end() || !field->is_object()) continue;
    InputJson inner = std::move(*field);
    for (const auto& [key, value] : fields_.items()) {
      if (!value.is_null()) outer_[key] = std::move(value);
    }
    fields_ = std::move(inner);
    nested_ = true;
  }
  text_type_ = text_field(fields_, "model_type");
}

void Config::inherit_outer_fields() {
  for (const auto& [key, value] : outer_.items()) {
    if (fields_[key].is_null()) fields_[key] = value;
  }
}

const InputJson* Config::find(Names names) {
  const char* usual = *names.begin();
  bool left_out = true;
  for (const InputJson* object : {layer_, &std::as_const(fields_)}) {
    if (object == nullptr) continue;
    for (const char* name : names) {
      const auto field = object->find(name);
      if (field == object->end()) continue;
      if (!field->is_null()) return &*field;
      left_out = false;
    }
    if (!left_out) return nullptr;
  }
  const auto standard = defaults_.find(usual);
  if (standard == defaults_.end() || standard->is_null()) return nullptr;
  defaults_used_.emplace(usual);
  return &*standard;
}

bool Config::flag(const char* name) {
  const InputJson* field = find({name});
  if (field != nullptr && !field->is_boolean()) {
    refuse(std::string("has a ") + name + " that is " + describe(*field) + ", not true or false");
  }
  return field != nullptr && field->get<bool>();
}

int64_t Config::size(Names names, std::optional<int64_t> otherwise) {
  const InputJson* field = find(names);
  const char* name = *names.begin();
  if (field == nullptr && otherwise) return *otherwise;
  if (field == nullptr) refuse(std::string("has no ") + name);
  const int64_t least = otherwise == 0 ? 0 : 1;
  const int64_t value = to_integer(*field).value_or(-1);
  if (value < least || value > kMaxSize) {
    // A float may stand for a NaN or an Infinity, so it is not quoted.
    const std::string found = field->is_number_float() ? "" : ", but " + describe(*field);
    refuse(std::string("has a ") + name + " that is not an integer from " + std::to_string(least) +
           " to " + std::to_string(kMaxSize) + found);
  }
  return value;
}

const InputJson* Config::layer_list(const char* name) {
  const InputJson* list = find({name});
  if (list == nullptr) return nullptr;
  const int64_t layers = size(kLayerCount);
  if (!list->is_array() || std::cmp_not_equal(list->size(), layers)) {
    refuse(std::string("has a ") + name + " that is not a list of its " + std::to_string(layers) +
           " layers");
  }
  return list;
}

std::optional<std::string> Config::dtype() const {
  for (const char* name : {"dtype", "torch_dtype"}) {
    for (const InputJson* object : {&fields_, &outer_}) {
      if (std::string text = text_field(*object, name); !text.empty()) return text;
    }
  }
  return std::nullopt;
}

void Config::erase(Names names) {
  for (const char* name : names) fields_.erase(name);
}

void Config::refuse(const std::string& cause) const {
  throw InvalidArgument("--model: " + path_ + " " + cause +
                        "; give --bytes-per-token, or sizes in --capacity-blocks");
}

}  // namespace pagedkv::cli

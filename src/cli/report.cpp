#include "report.h"

#include <algorithm>
#include <ostream>
#include <string>
#include <vector>

#include "json.h"

namespace pagedkv::cli {
namespace {

using Row = std::vector<std::string>;

Json as_json(const Value& value) {
  if (const auto* integer = std::get_if<int64_t>(&value)) return *integer;
  if (const auto* number = std::get_if<double>(&value)) return *number;
  if (const auto* text = std::get_if<std::string>(&value)) return *text;
  Json json;
  if (const auto* list = std::get_if<List>(&value)) {
    json = Json::array();
    for (const Value& item : *list) json.push_back(as_json(item));
  } else if (const auto* fields = std::get_if<Fields>(&value)) {
    json = Json::object();
    for (const Field& field : *fields) json[field.name] = as_json(field.value);
  }
  return json;
}

std::string to_cell(const Json& value) {
  if (value.is_null() || (value.is_array() && value.empty())) return "-";
  if (value.is_array() && !value.front().is_structured()) {
    std::string list;
    for (const Json& item : value) list += (list.empty() ? "" : ", ") + to_cell(item);
    return list;
  }
  if (!value.is_string()) return dump(value);
  std::string text = value.get<std::string>();
  // Control characters from a file must not reach the terminal, which would obey them.
  const auto is_control = [](unsigned char c) { return c < 0x20 || c == 0x7f; };
  std::ranges::replace_if(text, is_control, '?');
  return text.empty() ? "-" : text;
}

std::string to_label(std::string key) {
  std::ranges::replace(key, '_', ' ');
  return key;
}

void print_table(const Json& objects, const std::string& indent, std::ostream& out) {
  Row keys;
  for (const Json& object : objects) {
    for (const auto& field : object.items()) {
      if (std::ranges::find(keys, field.key()) == keys.end()) keys.push_back(field.key());
    }
  }
  Row lines(objects.size() + 1, indent);
  for (const std::string& key : keys) {
    Row column{to_label(key)};
    for (const Json& object : objects) column.push_back(to_cell(object.value(key, Json())));
    size_t width = 0;
    for (const std::string& cell : column) width = std::max(width, cell.size());
    for (size_t i = 0; i < lines.size(); ++i) {
      if (key != keys.back()) column[i].resize(width + 2, ' ');
      lines[i] += column[i];
    }
  }
  for (const std::string& line : lines) out << line << '\n';
}

void print_fields(const Json& fields, const std::string& indent, std::ostream& out) {
  size_t width = 0;
  for (const auto& field : fields.items()) width = std::max(width, field.key().size());
  for (const auto& field : fields.items()) {
    const Json& value = field.value();
    out << indent << to_label(field.key()) << ':';
    if (value.is_object()) {
      print_fields(value, indent + "  ", out << '\n');
    } else if (value.is_array() && !value.empty() && value.front().is_object()) {
      print_table(value, indent + "  ", out << '\n');
    } else {
      out << std::string(width + 1 - field.key().size(), ' ') << to_cell(value) << '\n';
    }
  }
}

}  // namespace

void print_json(const Value& content, std::ostream& out) {
  out << dump(as_json(content), 2) << '\n';
}

void print_text(const Value& content, std::ostream& out) {
  const Json json = as_json(content);
  (json.is_array() ? print_table : print_fields)(json, "", out);
}

}  // namespace pagedkv::cli

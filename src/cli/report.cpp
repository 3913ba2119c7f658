#include "report.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <ostream>
#include <string>
#include <vector>

#include "terminal_text.h"

namespace pagedkv::cli {
namespace {

using Json = nlohmann::ordered_json;
using Row = std::vector<std::string>;

/// A wider cell pushes only its own line out, or one long name in a file would pad every line.
constexpr size_t kMaxColumnWidth = 256;

/// Paths and records may hold any bytes. Those that are not UTF-8 become U+FFFD.
std::string dump(const Json& value, int indent = -1) {
  return value.dump(indent, ' ', false, Json::error_handler_t::replace);
}

std::string padded(std::string text, size_t width) {
  text.resize(std::max(text.size() + 1, width), ' ');
  return text;
}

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
    // The names are distinct. Searching for each, as `operator[]` does, would be quadratic.
    auto& members = json.get_ref<Json::object_t&>();
    members.reserve(fields->size());
    for (const Field& field : *fields) members.emplace_back(field.name, as_json(field.value));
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
  const std::string text = masked(value.is_string() ? value.get<std::string>() : dump(value));
  return text.empty() ? "-" : text;
}

std::string to_label(std::string key) {
  std::ranges::replace(key, '_', ' ');
  return masked(key);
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
    width = std::min(width, kMaxColumnWidth);
    for (size_t i = 0; i < lines.size(); ++i) {
      lines[i] += key != keys.back() ? padded(column[i], width + 2) : column[i];
    }
  }
  for (const std::string& line : lines) out << line << '\n';
}

void print_fields(const Json& fields, const std::string& indent, std::ostream& out) {
  size_t width = 0;
  for (const auto& field : fields.items()) width = std::max(width, field.key().size());
  width = std::min(width, kMaxColumnWidth);
  for (const auto& field : fields.items()) {
    const Json& value = field.value();
    const std::string label = to_label(field.key()) + ':';
    out << indent;
    if (value.is_object()) {
      print_fields(value, indent + "  ", out << label << '\n');
    } else if (value.is_array() && !value.empty() && value.front().is_object()) {
      print_table(value, indent + "  ", out << label << '\n');
    } else {
      out << padded(label, width + 2) << to_cell(value) << '\n';
    }
  }
}

}  // namespace

void print_json(const Value& content, std::ostream& out) {
  out << escaped(dump(as_json(content), 2)) << '\n';
}

void print_text(const Value& content, std::ostream& out) {
  const Json json = as_json(content);
  (json.is_array() ? print_table : print_fields)(json, "", out);
}

}  // namespace pagedkv::cli

#pragma once

#include <cstdint>
#include <iosfwd>
#include <string>
#include <variant>
#include <vector>

namespace pagedkv::cli {

struct Value;
struct Field;
using List = std::vector<Value>;
using Fields = std::vector<Field>;

/// What JSON can hold, without the library that prints it. The default is null.
struct Value : std::variant<std::monostate, int64_t, double, std::string, List, Fields> {
  using variant::variant;
};

struct Field {
  std::string name;
  Value value;
};

enum ExitCode : int {
  kSuccess = 0,
  kFailure = 1,  // A bad record, or any other error.
  kUsage = 2,
  kUnreadable = 3,
};

/// What a subcommand found: fields, or a list of rows of them, and how the command is to exit.
struct Report {
  Value content;
  ExitCode exit_code = kSuccess;
};

void print_json(const Value& content, std::ostream& out);

/// Prints one field to a line. Nested fields are indented, and a list of rows becomes a table.
void print_text(const Value& content, std::ostream& out);

}  // namespace pagedkv::cli

#include "trace.h"

#include <string_view>

#include "parse.h"

namespace pagedkv::cli {
namespace {

InputJson parse_object(const std::string& line, const LineReader& lines) {
  if (find_too_deep(line)) lines.refuse("it has " + too_deep_message());
  InputJson object;
  try {
    object = InputJson::parse(line);
  } catch (const InputJson::exception& error) {
    // The parser sees one line at a time, so the line number in its message is left out.
    const std::string_view what = error.what();
    const size_t column = what.find("column ");
    lines.refuse("not valid JSON: " +
                 excerpt(what.substr(column != what.npos ? column : what.find(' ') + 1)) +
                 "; each line must be one JSON object");
  }
  if (!object.is_object()) lines.refuse("it is " + describe(object) + ", not a JSON object");
  return object;
}

void read_ids(const InputJson& array, const std::string& name, const LineReader& lines,
              std::vector<Token>& ids) {
  if (!array.is_array()) lines.refuse(name + " is " + describe(array) + "; give an array of ids");
  ids.clear();
  for (const InputJson& item : array) {
    const std::optional<int64_t> id = to_integer(item);
    if (!id) {
      lines.refuse(name + "[" + std::to_string(ids.size()) + "] is " + describe(item) +
                   "; an id is an integer of at most 64 bits");
    }
    ids.push_back(*id);
  }
}

bool fits(int64_t length, int64_t blocks, int64_t block_size) {
  if (block_size == 0) return false;
  return length >= 0 && length <= blocks * block_size && ceil_div(length, block_size) == blocks;
}

int64_t input_length(const InputJson& field, int64_t blocks, int64_t block_size,
                     const LineReader& lines) {
  const int64_t length = to_integer(field).value_or(-1);
  if (fits(length, blocks, block_size)) return length;
  std::string option = "--block-size";
  for (int64_t size = 1; size <= 1 << 20; size *= 2) {
    if (!fits(length, blocks, size)) continue;
    option += " (" + std::to_string(size) + " fits this line)";
    break;
  }
  lines.refuse("input_length is " + describe(field) + ", but there are " + std::to_string(blocks) +
               " hash_ids; give one id for each " + std::to_string(block_size) +
               " tokens and one for the rest, or another " + option);
}

const char* field_name(bool by_block) { return by_block ? "hash_ids" : "tokens"; }

}  // namespace

bool TraceReader::next(Request& request) {
  if (!lines_.next(line_)) return false;
  const InputJson object = parse_object(line_, lines_);
  if (!object.contains("hash_ids") && !object.contains("tokens")) {
    lines_.refuse("it has neither hash_ids nor tokens; give one of the two");
  }
  request.by_block = by_block_.value_or(object.contains("hash_ids"));
  by_block_ = request.by_block;
  const std::string name = field_name(request.by_block);
  const auto ids = object.find(name);
  if (ids == object.end()) {
    lines_.refuse(std::string("it has ") + field_name(!request.by_block) +
                  ", but earlier lines have " + name + "; replay each kind on its own");
  }
  read_ids(*ids, name, lines_, request.ids);
  const int64_t count = std::ssize(request.ids);
  request.tokens = request.by_block ? count * block_size_ : count;
  if (const auto length = object.find("input_length"); request.by_block && length != object.end()) {
    request.tokens = input_length(*length, count, block_size_, lines_);
    fits_half_ = fits_half_ && fits(request.tokens, count, block_size_ / 2);
    fits_twice_ = fits_twice_ && fits(request.tokens, count, block_size_ * 2);
  }
  return true;
}

}  // namespace pagedkv::cli

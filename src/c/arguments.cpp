#include "c/arguments.h"

#include <algorithm>
#include <cstring>
#include <string>

namespace pagedkv::c {
namespace {

using std::to_string;

constexpr int64_t kSizeField = sizeof(int64_t);
// No struct will grow this far, so a greater size was never set.
constexpr int64_t kMaxStructSize = 4096;
// Beyond any address space, and low enough that an array's size in bytes cannot overflow.
constexpr int64_t kMaxCount = int64_t{1} << 48;

int64_t size_field(const void* from) {
  int64_t size = 0;
  std::memcpy(&size, from, sizeof size);
  return size;
}

size_t struct_size(const void* from, const char* name) {
  const int64_t size = size_field(from);
  // Every release's structs end on 8 bytes, so no field is ever cut in two. None has only its size:
  // that is the sizeof of a pointer, and would silently leave every field at its default.
  if (size <= kSizeField || size > kMaxStructSize || size % kSizeField != 0) {
    throw Misuse("struct_size of " + std::string(name) + " is " + to_string(size) +
                 "; set it to the struct's sizeof");
  }
  return static_cast<size_t>(size);
}

}  // namespace

void check_pointer(const void* pointer, const char* name) {
  if (pointer == nullptr) throw Misuse(std::string(name) + " is NULL, but is required");
}

void check_array(const void* elements, int64_t count, const char* name) {
  if (count < 0 || count > kMaxCount) {
    throw Misuse("the count of " + std::string(name) + " is " + to_string(count) +
                 "; pass the number of its elements");
  }
  if (elements == nullptr && count > 0) {
    throw Misuse(std::string(name) + " is NULL, but its count is " + to_string(count) +
                 "; pass the elements, or a count of 0");
  }
}

void check_counted(const void* values, int64_t count, const char* name, const char* count_name) {
  if (values == nullptr || count != 0) return;
  throw Misuse(std::string(name) + " is given, but " + count_name + " is 0; set both, or neither");
}

void read_struct(const void* from, int64_t index, std::span<std::byte> to, const char* name) {
  const size_t size = struct_size(from, name);
  const std::span given(static_cast<const std::byte*>(from) + index * size, size);
  if (size_field(given.data()) != size_field(from)) {
    throw Misuse("struct_size of " + std::string(name) + "[" + to_string(index) + "] is " +
                 to_string(size_field(given.data())) + ", but that of the first is " +
                 to_string(size) + "; set it to the struct's sizeof in every element");
  }
  const size_t known = std::min(size, to.size());
  for (size_t i = known; i < size; ++i) {
    if (given[i] == std::byte{0}) continue;
    throw Misuse(std::string(name) + " sets a field at byte " + to_string(i) +
                 ", but this release knows only the first " + to_string(known) +
                 "; leave newer fields zero, or use a newer pagedkv");
  }
  std::memcpy(to.data(), given.data(), known);
}

void write_struct(std::span<const std::byte> from, void* to, const char* name) {
  check_pointer(to, name);
  const std::span target(static_cast<std::byte*>(to), struct_size(to, name));
  for (size_t i = kSizeField; i < target.size(); ++i) {
    target[i] = i < from.size() ? from[i] : std::byte{0};
  }
}

void write_array(std::span<const int64_t> values, int64_t* to, int64_t capacity, int64_t* count) {
  required(count, "count") = std::ssize(values);
  if (to == nullptr) return;
  if (capacity < std::ssize(values)) {
    throw Misuse("capacity is " + to_string(capacity) + "; pass room for " +
                 to_string(values.size()));
  }
  std::copy(values.begin(), values.end(), to);
}

std::vector<Range> to_ranges(const pagedkv_range* ranges, int64_t count, const char* name) {
  std::vector<Range> result;
  for (const auto [start, stop] : array(ranges, count, name)) result.push_back({start, stop});
  return result;
}

std::optional<int64_t> flagged(int64_t given, int64_t value, const char* name) {
  if (given != 0) return value;
  if (value == 0) return std::nullopt;
  throw Misuse(std::string(name) + " is " + to_string(value) + ", but has_" + name +
               " is 0; set both, or neither");
}

}  // namespace pagedkv::c

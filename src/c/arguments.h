// Pointers, arrays and structs that carry their size, checked on the way in and out.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "c/boundary.h"
#include "pagedkv/sequence.h"

namespace pagedkv::c {

void check_pointer(const void* pointer, const char* name);
void check_array(const void* elements, int64_t count, const char* name);
/// A count that was forgotten would silently give the default in place of the values.
void check_counted(const void* values, int64_t count, const char* name, const char* count_name);

/// Copies element `index` of an array of the caller's structs, whatever their size, over the zeroed
/// `to`.
void read_struct(const void* from, int64_t index, std::span<std::byte> to, const char* name);

/// Copies all but `struct_size` into the caller's struct, whatever its size.
void write_struct(std::span<const std::byte> from, void* to, const char* name);

/// Sets `count`, and copies the values unless `to` is null.
void write_array(std::span<const int64_t> values, int64_t* to, int64_t capacity, int64_t* count);

template <class T>
T& required(T* pointer, const char* name) {
  check_pointer(pointer, name);
  return *pointer;
}

inline const char* text(const char* string, const char* name) { return &required(string, name); }

template <class T>
std::span<T> array(T* elements, int64_t count, const char* name) {
  check_array(elements, count, name);
  return {elements, static_cast<size_t>(count)};
}

/// The caller's struct as this release knows it. A null one is all zeros.
template <class Struct>
Struct read(const Struct* from, const char* name) {
  Struct known{};
  if (from != nullptr) read_struct(from, 0, std::as_writable_bytes(std::span(&known, 1)), name);
  return known;
}

/// What `convert` makes of each of the caller's structs.
template <class Struct, class Convert>
auto read_each(const Struct* from, int64_t count, const char* name, const Convert& convert) {
  check_array(from, count, name);
  std::vector<decltype(convert(*from))> results;
  for (int64_t i = 0; i < count; ++i) {
    Struct known{};
    read_struct(from, i, std::as_writable_bytes(std::span(&known, 1)), name);
    results.push_back(convert(known));
  }
  return results;
}

template <class Struct>
void write(const Struct& from, Struct* to, const char* name) {
  write_struct(std::as_bytes(std::span(&from, 1)), to, name);
}

template <class T>
std::optional<T> unless_zero(T value) {
  return value == T{} ? std::nullopt : std::optional(value);
}

std::vector<Range> to_ranges(const pagedkv_range* ranges, int64_t count, const char* name);

/// For a field of which 0 is a value, so that `has_<name>` says whether it is given.
std::optional<int64_t> flagged(int64_t given, int64_t value, const char* name);

}  // namespace pagedkv::c

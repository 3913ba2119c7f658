// The table of storage formats: what they have in common on every device, and in records. It needs
// only the public headers and no linking, so the front ends read it too.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>

#include "pagedkv/layer.h"

namespace pagedkv {

enum class FormatKind : uint8_t {
  kFloat,    // Each element is rounded as it is.
  kFloat8,   // Each element is divided by the layer's scale first.
  kInteger,  // A row is codes, and then their `Affine`.
};

struct FormatInfo {
  const char* name = nullptr;  // Records hold it, so it never changes.
  int bits = 0;                // Of one element or code.
  FormatKind kind = FormatKind::kFloat;
  DType record_dtype = DType::kUInt8;  // Of the tensor that holds such rows in a record.
};

#pragma GCC diagnostic push
#pragma GCC diagnostic error "-Wswitch"
/// A value that is not in the enum has no name. One that is, and has no line here, does not
/// compile.
constexpr FormatInfo format_info(Format format) {
  switch (format) {
    case Format::kFloat32:
      return {"float32", 32, FormatKind::kFloat, DType::kFloat32};
    case Format::kFloat16:
      return {"float16", 16, FormatKind::kFloat, DType::kFloat16};
    case Format::kBFloat16:
      return {"bfloat16", 16, FormatKind::kFloat, DType::kBFloat16};
    case Format::kFloat8E4M3:
      return {"float8_e4m3", 8, FormatKind::kFloat8, DType::kFloat8E4M3};
    case Format::kFloat8E5M2:
      return {"float8_e5m2", 8, FormatKind::kFloat8, DType::kFloat8E5M2};
    case Format::kInt8:
      return {"int8", 8, FormatKind::kInteger, DType::kUInt8};
    case Format::kInt4:
      return {"int4", 4, FormatKind::kInteger, DType::kUInt8};
  }
  return {};
}
#pragma GCC diagnostic pop

/// Formats are numbered from 1 to this.
inline constexpr int kFormatCount = [] {
  int count = 0;
  while (format_info(static_cast<Format>(count + 1)).name != nullptr) ++count;
  return count;
}();

constexpr bool is_format(int64_t number) { return number >= 1 && number <= kFormatCount; }
constexpr bool is_float8(Format format) { return format_info(format).kind == FormatKind::kFloat8; }
constexpr bool is_integer(Format format) {
  return format_info(format).kind == FormatKind::kInteger;
}

template <Format kFormat>
using FormatConstant = std::integral_constant<Format, kFormat>;

/// Calls `body` with `format`, which must be in the enum, as a `FormatConstant`. `body` is compiled
/// for every format, so a back end that lacks the codec of one does not compile.
template <int kNumber = 1, class Body>
[[gnu::always_inline]] constexpr decltype(auto) with_format(Format format, const Body& body) {
  constexpr auto kFormat = static_cast<Format>(kNumber);
  if constexpr (kNumber < kFormatCount) {
    if (format != kFormat) return with_format<kNumber + 1>(format, body);
  }
  return body(FormatConstant<kFormat>());
}

constexpr std::optional<Format> parse_format(std::string_view name) {
  for (int number = 1; number <= kFormatCount; ++number) {
    const auto format = static_cast<Format>(number);
    if (name == format_info(format).name) return format;
  }
  return std::nullopt;
}

/// For messages: every name between `quote`s, with commas between them and `last` before the last.
inline std::string format_names(std::string_view quote, std::string_view last) {
  std::string names;
  for (int number = 1; number <= kFormatCount; ++number) {
    if (number > 1) names += number < kFormatCount ? ", " : last;
    names.append(quote).append(format_info(static_cast<Format>(number)).name).append(quote);
  }
  return names;
}

/// Follows the codes of an integer row: x = code * scale + zero.
struct Affine {
  float scale;
  float zero;
};

/// The bytes that the elements, or the codes, of one token of one head take.
constexpr int64_t code_bytes(Format format, int64_t dim) {
  return (dim * format_info(format).bits + 7) / 8;
}

constexpr int64_t affine_bytes(Format format) { return is_integer(format) ? sizeof(Affine) : 0; }

constexpr int64_t row_bytes(Format format, int64_t dim) {
  return code_bytes(format, dim) + affine_bytes(format);
}

/// A row of ggml's q8_0 is whole groups: a float16 scale, and then int8 codes. Attention reads such
/// rows in an engine's cache. It is no `Format`, since pagedkv never writes it.
struct Q8Group {
  static constexpr int64_t kChannels = 32;
  static constexpr int64_t kBytes = 2 + kChannels;
};

/// Integer keys are mixed before they are rounded, to spread their few huge channels: some channels
/// change sign, and blocks of them go through a Walsh-Hadamard transform. Without the signs, a
/// row's mean would land in one channel. They are the first 128 bits of the fraction of pi. Stored
/// data depends on them.
constexpr bool flips_sign(int64_t channel) {
  const uint64_t signs = channel / 64 % 2 == 0 ? 0x243F6A8885A308D3 : 0x13198A2E03707344;
  return (signs >> (channel % 64) & 1) != 0;
}

}  // namespace pagedkv

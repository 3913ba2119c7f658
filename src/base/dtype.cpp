#include "base/dtype.h"

#include <array>

#include "base/check.h"
#include "base/format.h"

namespace pagedkv {
namespace {

struct Description {
  const char* name;
  int64_t bytes;
};

// In the order of the enum.
constexpr auto kDTypes = std::to_array<Description>({
    {"float32", 4},
    {"float16", 2},
    {"bfloat16", 2},
    {"float64", 8},
    {"float8_e4m3", 1},
    {"float8_e5m2", 1},
    {"int8", 1},
    {"int16", 2},
    {"int32", 4},
    {"int64", 8},
    {"uint8", 1},
    {"uint16", 2},
    {"uint32", 4},
    {"uint64", 8},
    {"bool", 1},
});

const Description& describe(DType dtype) {
  const size_t index = static_cast<size_t>(dtype) - static_cast<size_t>(DType::kFloat32);
  require(index < kDTypes.size(), static_cast<int>(dtype), " is not a DType");
  return kDTypes[index];
}

}  // namespace

int64_t size_of(DType dtype) { return describe(dtype).bytes; }
const char* name_of(DType dtype) { return describe(dtype).name; }

const char* name_of(Format format) {
  require(is_format(static_cast<int>(format)), static_cast<int>(format), " is not a Format");
  return format_info(format).name;
}

}  // namespace pagedkv

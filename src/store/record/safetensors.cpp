#include "store/record/safetensors.h"

#include <algorithm>
#include <array>
#include <limits>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/check.h"

namespace pagedkv {
namespace {

using Json = nlohmann::json;

struct TypeName {
  DType dtype;
  const char* name;
};

constexpr auto kTypeNames = std::to_array<TypeName>({
    {DType::kFloat32, "F32"},
    {DType::kFloat16, "F16"},
    {DType::kBFloat16, "BF16"},
    {DType::kFloat64, "F64"},
    {DType::kFloat8E4M3, "F8_E4M3"},
    {DType::kFloat8E5M2, "F8_E5M2"},
    {DType::kInt8, "I8"},
    {DType::kInt16, "I16"},
    {DType::kInt32, "I32"},
    {DType::kInt64, "I64"},
    {DType::kUInt8, "U8"},
    {DType::kUInt16, "U16"},
    {DType::kUInt32, "U32"},
    {DType::kUInt64, "U64"},
    {DType::kBool, "BOOL"},
});

/// Takes the parser's events, and stops it at the first that a header cannot hold. No tree is
/// built, so nesting costs neither stack nor memory.
class HeaderBuilder final : public Json::json_sax_t {
 public:
  bool start_object(size_t /*count*/) override {
    if (depth_ >= 2) return too_deep();
    if (++depth_ == 2 && !in_metadata()) header.tensors.emplace_back().name = section_;
    typed_ = shaped_ = false;
    offsets_.clear();
    return true;
  }

  bool end_object() override {
    if (depth_-- != 2 || in_metadata()) return true;
    if (!typed_ || !shaped_ || offsets_.size() != 2) return stop("has an incomplete tensor entry");
    header.tensors.back().begin = offsets_[0];
    header.tensors.back().end = offsets_[1];
    return true;
  }

  bool start_array(size_t /*count*/) override {
    if (depth_ == 3) return too_deep();
    if (depth_ != 2 || in_metadata()) return misplaced();
    if (field_ == "shape" ? std::exchange(shaped_, true) : field_ != "data_offsets") {
      return misplaced();
    }
    ++depth_;
    return true;
  }

  bool end_array() override {
    --depth_;
    return true;
  }

  bool key(std::string& name) override {
    (depth_ == 1 ? section_ : field_) = name;
    return true;
  }

  bool string(std::string& value) override {
    if (depth_ != 2) return misplaced();
    if (in_metadata()) return header.metadata.emplace(field_, value).second || misplaced();
    if (field_ != "dtype") return misplaced();
    // An unknown type is no error yet: the file may be foreign or newer, rather than damaged.
    const auto* type = std::ranges::find(kTypeNames, value, &TypeName::name);
    if (type == kTypeNames.end()) {
      header.types_known = false;
    } else {
      header.tensors.back().dtype = type->dtype;
    }
    typed_ = true;
    return true;
  }

  bool number_unsigned(uint64_t value) override {
    if (depth_ != 3 || !std::in_range<int64_t>(value)) return misplaced();
    std::vector<int64_t>& list = field_ == "shape" ? header.tensors.back().shape : offsets_;
    if (list.size() == TensorView::kMaxRank) return stop("has a list of more than 8 numbers");
    list.push_back(static_cast<int64_t>(value));
    return true;
  }

  bool null() override { return (depth_ == 1 && in_metadata()) || misplaced(); }
  bool boolean(bool /*value*/) override { return misplaced(); }
  bool number_integer(int64_t /*value*/) override { return misplaced(); }
  bool number_float(double /*value*/, const std::string& /*text*/) override { return misplaced(); }
  bool binary(binary_t& /*value*/) override { return misplaced(); }
  bool parse_error(size_t /*position*/, const std::string& /*token*/,
                   const Json::exception& /*error*/) override {
    return stop("is not JSON");
  }

  Header header;
  const char* problem = "";

 private:
  [[nodiscard]] bool in_metadata() const { return section_ == "__metadata__"; }
  bool misplaced() { return stop("has a value or a nesting that safetensors does not allow"); }
  bool too_deep() { return stop("is past the nesting limit of 3 levels"); }
  bool stop(const char* reason) {
    problem = reason;
    return false;
  }

  int depth_ = 0;
  std::string section_;
  std::string field_;
  std::vector<int64_t> offsets_;
  bool typed_ = false;
  bool shaped_ = false;
};

}  // namespace

const char* safetensors_name(DType dtype) {
  return std::ranges::find(kTypeNames, dtype, &TypeName::dtype)->name;
}

std::string encode_header(const Header& header) {
  Json root;
  root["__metadata__"] = header.metadata;
  for (const TensorEntry& tensor : header.tensors) {
    Json& entry = root[tensor.name];
    entry["dtype"] = safetensors_name(tensor.dtype);
    entry["shape"] = tensor.shape;
    entry["data_offsets"] = std::vector<int64_t>{tensor.begin, tensor.end};
  }
  std::string text = root.dump();
  text.resize(round_up(std::ssize(text), 8), ' ');
  return text;
}

Header parse_header(std::string_view text) {
  HeaderBuilder builder;
  if (!Json::sax_parse(text, &builder)) {
    fail<BadRecord>("it is damaged, or not a safetensors file: the header ", builder.problem);
  }
  return std::move(builder.header);
}

}  // namespace pagedkv

#include "options.h"

#include <string>

#include "base/format.h"
#include "base/sizes.h"
#include "bindings.h"
#include "tensor.h"

namespace pagedkv::python {
namespace {

Format to_format(nb::handle value, Argument argument) {
  const std::string name = to_text(value, argument);
  // The FP8 type that has no infinity goes by this name in torch and NumPy.
  const std::optional<Format> format = parse_format(name == "float8_e4m3fn" ? "float8_e4m3" : name);
  if (!format) refuse(argument, value, format_names("'", " or "));
  return *format;
}

DType to_dtype(nb::handle value, Argument argument) {
  const std::optional<DType> dtype = dtype_named(to_text(value, argument));
  if (!dtype) refuse(argument, value, "a real float, integer or bool type, such as 'float32'");
  return *dtype;
}

/// Converts the attributes of one Python object.
struct Fields {
  nb::handle object;
  const char* type;

  template <class Convert>
  auto get(const char* name, Convert convert) const {
    return convert(nb::getattr(object, name), Argument{type, name});
  }

  template <class Convert>
  auto optional(const char* name, Convert convert) const {
    return unless_none(convert, nb::getattr(object, name), {type, name});
  }
};

std::vector<double> to_frequencies(nb::handle value, Argument argument) {
  std::vector<double> result;
  if (value.is_none()) return result;
  for (const nb::handle item : to_items(value, argument, "a list of numbers")) {
    result.push_back(to_double(item, argument));
  }
  if (result.empty()) refuse(argument, value, "one for each pair of channels, or None");
  return result;
}

/// The Python class has made them float32, since the packed operators convert a layer on every
/// call.
std::vector<float> to_channels(nb::handle value, Argument /*argument*/) {
  const auto bytes = nb::cast<nb::bytes>(value);
  const auto* floats = static_cast<const float*>(bytes.data());
  const size_t count = bytes.size() / sizeof(float);
  return {floats, floats + count};
}

}  // namespace

Rope to_rope(nb::handle rope) {
  const Fields fields{rope, "Rope"};
  return {.theta = fields.get("theta", to_double),
          .scale = fields.get("scale", to_double),
          .frequencies = fields.get("frequencies", to_frequencies),
          .dim = fields.optional("dim", to_int),
          .interleaved = fields.get("interleaved", to_bool),
          .by_rank = fields.get("by_rank", to_bool)};
}

Layer to_layer(nb::handle layer) {
  const Fields fields{layer, "Layer"};
  return {.query_heads = fields.get("query_heads", to_int),
          .kv_heads = fields.get("kv_heads", to_int),
          .head_dim = fields.get("head_dim", to_int),
          .format = fields.get("format", to_format),
          .value_dim = fields.optional("value_dim", to_int),
          .value_format = fields.optional("value_format", to_format),
          .key_scale = fields.optional("key_scale", to_double),
          .value_scale = fields.optional("value_scale", to_double),
          .window = fields.optional("window", to_int),
          .rope = fields.optional("rope", [](nb::handle rope, Argument) { return to_rope(rope); }),
          .latent = fields.get("latent", to_bool),
          .shares = fields.optional("shares", to_int),
          .key_center = fields.get("_key_center_bytes", to_channels),
          .key_spread = fields.get("_key_spread_bytes", to_channels),
          .chunk = fields.optional("chunk", to_int)};
}

State to_state(nb::handle state) {
  const Fields fields{state, "State"};
  const auto initial = nb::cast<nb::bytes>(state.attr("_initial_bytes"));
  const auto* bytes = static_cast<const std::byte*>(initial.data());
  return {.shape = fields.get("shape", to_ints),
          .dtype = to_dtype(state.attr("_dtype_name"), {"State", "dtype"}),
          .initial = {bytes, bytes + initial.size()}};
}

void bind_options(nb::module_& module) {
  // So that a wrong type or name is reported where it was written, not where the cache is made.
  module.def("check_layer", [](nb::handle layer) { to_layer(layer); });
  module.def("check_rope", [](nb::handle rope) { to_rope(rope); });
  module.def("check_state", [](nb::handle state) { to_state(state); });
  module.attr("size_units") = kSizeUnits;
  module.def("parse_size", [](const nb::bytes& text) {
    const std::optional<int64_t> bytes = parse_size({text.c_str(), text.size()});
    return bytes ? nb::object(nb::int_(*bytes)) : nb::none();
  });
}

}  // namespace pagedkv::python

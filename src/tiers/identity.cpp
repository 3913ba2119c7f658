#include "tiers/identity.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <optional>
#include <string>
#include <utility>

#include "base/check.h"
#include "base/dtype.h"
#include "store/digest.h"
#include "store/escape.h"

namespace pagedkv {
namespace {

/// The shortest text that tells `value` from every other, whatever the locale.
template <class Number>
std::string text_of(Number value) {
  std::array<char, 32> text{};
  return {text.data(), std::to_chars(text.data(), text.data() + text.size(), value).ptr};
}

std::string short_digest(std::span<const std::byte> bytes) {
  return to_hex(sha256({bytes})).substr(0, 32);
}

/// `name=value` words, in the order that docs/records.md fixes.
class Words {
 public:
  Words& add(const char* name, const std::string& value) {
    text.append(text.empty() ? "" : " ").append(name).append("=").append(value);
    return *this;
  }

  std::string text;
};

// From the options, since the angles that follow from them may differ with the math library.
void describe_rope(const Rope& rope, const Rotation& rotation, Words& words) {
  const std::string angles =
      rope.frequencies.empty()
          ? text_of(rope.theta)
          : std::string("frequencies:").append(short_digest(bytes_of(rope.frequencies)));
  words.add("rope", angles)
      .add("rope.scale", text_of(rope.scale))
      .add("rope.dim", text_of(2 * rotation.frequencies.size()))
      .add("rope.interleaved", text_of(int{rope.interleaved}))
      .add("rope.by_rank", text_of(int{rope.by_rank}));
}

std::string describe_layer(const Model& model, size_t index, const std::optional<Rope>& rope) {
  const LayerSpec& layer = model.layers[index];
  const Window window = model.groups[layer.group].window;
  Words words;
  words.add("kv_heads", text_of(layer.kv_heads))
      .add("head_dim", text_of(layer.keys.dim))
      .add("query_heads", text_of(layer.query_heads))
      .add("format", name_of(layer.keys.format))
      .add("value_dim", text_of(layer.values.dim))
      .add("value_format", name_of(layer.values.format))
      .add("key_scale", text_of(layer.keys.scale))
      .add("value_scale", text_of(layer.values.scale))
      .add("key_mix", text_of(layer.keys.mix_block))
      .add("latent", text_of(int{layer.latent}))
      .add("shares", layer.owner == index ? "none" : text_of(layer.owner))
      .add("window", window.size == kEndless ? "none" : text_of(window.size))
      .add("group", text_of(layer.group));
  if (rope) {
    describe_rope(*rope, layer.rotation, words);
  } else {
    words.add("rope", "none");
  }
  // A layer without the options below has no such words, and so keeps the records and keys that it
  // had.
  if (!layer.key_center.empty()) {
    words.add("key_center", short_digest(bytes_of(layer.key_center)))
        .add("key_spread", short_digest(bytes_of(layer.key_spread)));
  }
  if (window.chunk != kEndless) words.add("chunk", text_of(window.chunk));
  return words.text;
}

std::string describe_state(const State& state) {
  std::string shape = "[";
  for (const int64_t size : state.shape) {
    shape.append(shape.size() > 1 ? "," : "").append(text_of(size));
  }
  const bool zeros =
      std::ranges::all_of(state.initial, [](std::byte byte) { return byte == std::byte{0}; });
  return Words()
      .add("shape", shape.append("]"))
      .add("dtype", name_of(state.dtype))
      .add("initial", zeros ? "zeros" : short_digest(state.initial))
      .text;
}

/// The first words in which two descriptions differ. If one ends sooner, its side is "no" and the
/// name of the other's next word.
std::pair<std::string, std::string> first_difference(const std::string& a, const std::string& b) {
  const std::string spaced = a + ' ';
  const size_t same = std::ranges::mismatch(spaced, b + ' ').in1 - spaced.begin();
  const size_t start = same == 0 ? 0 : spaced.rfind(' ', same - 1) + 1;
  const auto word = [&](const std::string& text, const std::string& other) {
    if (start > text.size()) return "no " + other.substr(start, other.find('=', start) - start);
    return text.substr(start, text.find(' ', start) - start);
  };
  return {word(a, b), word(b, a)};
}

}  // namespace

Metadata describe_model(const CacheOptions& options, const Model& model) {
  Metadata identity = {{"model_id", escape(options.model_id)},
                       {"layers", text_of(model.layers.size())},
                       {"states", text_of(model.states.size())}};
  for (size_t i = 0; i < model.layers.size(); ++i) {
    identity["layers." + text_of(i)] = describe_layer(model, i, options.layers[i].rope);
  }
  for (size_t i = 0; i < model.states.size(); ++i) {
    identity["states." + text_of(i)] = describe_state(model.states[i].state);
  }
  return identity;
}

void check_identity(const RecordReader& record, const Metadata& identity) {
  const auto check = [&](const std::string& field, const std::string& ours) {
    const std::string& theirs = record.text(field);
    if (theirs == ours) return;
    const bool has_words = field.find('.') != std::string::npos;
    const auto [saved, here] = has_words ? first_difference(theirs, ours) : std::pair(theirs, ours);
    fail<BadRecord>("it is from another model: ", field, has_words ? " has \"" : " is \"",
                    saved.substr(0, 200), "\" in the record, but \"", here,
                    "\" in this cache; load it into a cache with the options that saved it");
  };
  check("model_id", identity.at("model_id"));
  for (const auto& [field, value] : identity) check(field, value);  // Counts sort before items.
}

}  // namespace pagedkv

#include "tiers/transfer.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <string>

#include "store/digest.h"

namespace pagedkv {
namespace {

constexpr const char* kBidirectional = "bidirectional";

std::string tensor_name(size_t layer, const char* plane) {
  return "layers." + std::to_string(layer) + plane;
}

std::string state_name(size_t state) { return "states." + std::to_string(state); }

/// A layer's tensors in a record. A latent layer has no values, so `values` repeats `keys`.
struct LayerTensors {
  LayerTensors(const RecordLayout& record, const Model& model, size_t layer)
      : latent(model.layers[layer].latent),
        keys(record.tensor(tensor_name(layer, ".keys"))),
        values(latent ? keys : record.tensor(tensor_name(layer, ".values"))) {}

  bool latent;
  const PlacedTensor& keys;
  const PlacedTensor& values;
};

/// Calls `action(rows, spans, present)` for each stretch of `rows` whose spans are all present or
/// all absent.
template <class Action>
void for_each_stretch(std::span<const RowSpan> row_spans, Range rows, const Action& action) {
  const auto stop_of = [](const RowSpan& item) { return item.row + item.span.count; };
  auto at = std::ranges::upper_bound(row_spans, rows.start, {}, stop_of);
  std::vector<Span> spans;
  while (at != row_spans.end() && at->row < rows.stop) {
    const bool present = at->present;
    Range stretch{std::max(at->row, rows.start), 0};
    for (spans.clear(); at != row_spans.end() && at->row < rows.stop && at->present == present;
         ++at) {
      const int64_t skipped = std::max<int64_t>(rows.start - at->row, 0);
      stretch.stop = std::min(stop_of(*at), rows.stop);
      Span& span = spans.emplace_back(at->span);
      span.position += skipped;
      span.first += static_cast<int32_t>(skipped);
      span.count = static_cast<int32_t>(stretch.stop - at->row - skipped);
    }
    action(stretch, spans, present);
  }
}

/// Rows of a layer that were copied out of their pages.
struct Exported {
  Exported(const TransferContext& context, const LayerTensors& tensors, size_t layer,
           std::span<const Span> spans, int64_t count) {
    keys.resize(count * tensors.keys.row_bytes);
    if (!tensors.latent) values.resize(count * tensors.values.row_bytes);
    context.backend.export_rows(layer, spans, keys.bytes().data(), values.bytes().data());
  }

  Buffer keys;
  Buffer values;
};

bool starts_with(const std::byte* bytes, std::span<const std::byte> front) {
  return front.empty() || std::memcmp(bytes, front.data(), front.size()) == 0;
}

std::span<const std::byte> export_state(const TransferContext& context, size_t index,
                                        const Page& page, Buffer& buffer) {
  context.backend.export_state(index, page.address(),
                               buffer.resize(context.model().states[index].bytes).data());
  return buffer.bytes();
}

}  // namespace

void append_row_spans(std::vector<RowSpan>& row_spans, const GroupTable& table, int64_t page_size,
                      Range positions, int64_t row, const PendingLoad* load) {
  for (int64_t at = positions.start; at < positions.stop; at += row_spans.back().span.count) {
    row_spans.push_back({row + at - positions.start,
                         table.first_span({at, positions.stop}, page_size),
                         load != nullptr && !load->is_new(table.find(at / page_size))});
  }
}

std::vector<size_t> layers_of(const Model& model, size_t group) {
  std::vector<size_t> layers;
  for (size_t i = 0; i < model.layers.size(); ++i) {
    if (model.layers[i].group == group && model.layers[i].owner == i) layers.push_back(i);
  }
  return layers;
}

void add_layer_tensors(Header& header, const Model& model, size_t group, int64_t tokens) {
  for (const size_t index : layers_of(model, group)) {
    const LayerSpec& layer = model.layers[index];
    const auto add = [&](const char* name, const Plane& plane) {
      const DType dtype = format_info(plane.format).record_dtype;
      const int64_t width = dtype == DType::kUInt8 ? row_bytes(plane.format, plane.dim) : plane.dim;
      header.tensors.push_back({tensor_name(index, name), dtype, {tokens, layer.kv_heads, width}});
    };
    add(".keys", layer.keys);
    if (!layer.latent) add(".values", layer.values);
  }
}

void add_state_tensors(Header& header, const Model& model, int64_t snapshots) {
  for (size_t i = 0; i < model.states.size(); ++i) {
    const State& state = model.states[i].state;
    std::vector<int64_t> shape = {snapshots};
    for (const int64_t size : state.shape) shape.push_back(size);
    header.tensors.push_back({state_name(i), state.dtype, shape});
  }
}

void add_bidirectional_tensor(Header& header, std::span<const Range> ranges) {
  if (ranges.empty()) return;
  header.tensors.push_back({kBidirectional, DType::kInt64, {std::ssize(ranges), 2}});
}

void write_bidirectional(RecordWriter& record, std::span<const Range> ranges) {
  if (!ranges.empty()) record.write(record.tensor(kBidirectional), 0, bytes_of(ranges));
}

BidirectionalRanges read_bidirectional(const RecordReader& record, int64_t length) {
  if (!record.has_tensor(kBidirectional)) return {};
  const std::vector<int64_t> bounds = record.read_integers(kBidirectional, 2);
  BidirectionalRanges ranges;
  for (size_t i = 0; i < bounds.size(); i += 2) ranges.push_back({bounds[i], bounds[i + 1]});
  if (!are_bidirectional_ranges(ranges, length)) {
    fail<BadRecord>("it is damaged: no sequence can have its bidirectional ranges");
  }
  return ranges;
}

void write_rows(const TransferContext& context, RecordWriter& record, size_t layer,
                std::span<const RowSpan> row_spans, Range rows) {
  const LayerTensors tensors(record, context.model(), layer);
  for_each_stretch(row_spans, rows, [&](Range all, std::span<const Span> spans, bool /*present*/) {
    const Exported stored(context, tensors, layer, spans, all.stop - all.start);
    record.write(tensors.keys, all.start, stored.keys.bytes());
    if (!tensors.latent) record.write(tensors.values, all.start, stored.values.bytes());
  });
}

bool read_rows(const TransferContext& context, const RecordReader& record, size_t layer,
               std::span<const RowSpan> row_spans, Range rows, bool compare) {
  const LayerTensors tensors(record, context.model(), layer);
  const int64_t count = rows.stop - rows.start;
  std::array<Buffer, 2> scratch;
  const auto keys = record.read(tensors.keys, rows.start, count, scratch[0]);
  const auto values =
      tensors.latent ? keys : record.read(tensors.values, rows.start, count, scratch[1]);
  bool same = true;
  for_each_stretch(row_spans, rows, [&](Range part, std::span<const Span> spans, bool present) {
    const std::byte* key = keys.data() + (part.start - rows.start) * tensors.keys.row_bytes;
    const std::byte* value = values.data() + (part.start - rows.start) * tensors.values.row_bytes;
    if (!present) {
      context.backend.import_rows(layer, spans, key, value);
    } else if (compare) {
      const Exported stored(context, tensors, layer, spans, part.stop - part.start);
      same &= starts_with(key, stored.keys.bytes()) && starts_with(value, stored.values.bytes());
    }
  });
  return same;
}

void write_snapshot(const TransferContext& context, RecordWriter& record, int64_t row,
                    const Page& page) {
  Buffer buffer;
  for (size_t i = 0; i < context.model().states.size(); ++i) {
    record.write(record.tensor(state_name(i)), row, export_state(context, i, page, buffer));
  }
}

bool read_snapshot(const TransferContext& context, const RecordReader& record, int64_t row,
                   const Page& page, bool present) {
  std::array<Buffer, 2> scratch;
  bool same = true;
  for (size_t i = 0; i < context.model().states.size(); ++i) {
    const std::byte* saved = record.read(record.tensor(state_name(i)), row, 1, scratch[0]).data();
    if (present) {
      same &= starts_with(saved, export_state(context, i, page, scratch[1]));
    } else {
      context.backend.import_state(i, page.address(), saved);
    }
  }
  return same;
}

}  // namespace pagedkv

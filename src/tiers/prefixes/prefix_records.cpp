#include "tiers/prefixes/prefix_records.h"

#include <algorithm>
#include <array>
#include <utility>

#include "base/check.h"
#include "store/escape.h"
#include "tiers/identity.h"

namespace pagedkv {
namespace {

const char* kind_name(Part::Kind kind) {
  constexpr std::array kNames = {"block", "states", "marker", "ranges", "ranges_marker"};
  return kNames[static_cast<size_t>(kind)];
}

Digest root_digest(const Metadata& identity, const std::string& scope) {
  // No field holds a line break, so no two models or scopes give the same text.
  std::string root = "pagedkv " + std::to_string(kRecordVersion) + "\n";
  for (const auto& [field, value] : identity) root.append(field).append(" " + value + "\n");
  root += "scope " + escape(scope) + "\n";
  return sha256({bytes_of(root)});
}

}  // namespace

PrefixKeys::PrefixKeys(const Metadata& identity, const std::string& scope,
                       std::vector<Token> tokens, BidirectionalRanges ranges,
                       const std::optional<PrefixDigest>& head)
    : root_(root_digest(identity, scope)),
      start_(head ? head->position : 0),
      tokens_(std::move(tokens)),
      ranges_(std::move(ranges)),
      chain_{head ? head->digest : root_} {
  for (size_t start = 0; start + kBlockTokens <= tokens_.size(); start += kBlockTokens) {
    const auto block = std::span(tokens_).subspan(start, kBlockTokens);
    chain_.push_back(sha256({chain_.back(), bytes_of(std::string_view("\n")), bytes_of(block)}));
  }
}

PrefixDigest PrefixKeys::digest_at(int64_t position) const {
  return {position, position == 0 ? root_ : chain_.at((position - start_) / kBlockTokens)};
}

std::span<const Token> PrefixKeys::tokens_in(Range positions) const {
  if (positions.start >= positions.stop) return {};
  return std::span(tokens_).subspan(positions.start - start_, positions.stop - positions.start);
}

std::string PrefixKeys::of(const Part& part) const {
  std::string label = std::string(kind_name(part.kind)) + ' ' + std::to_string(part.group);
  if (const auto ranges = ranges_before(ranges_, part.stop); part.has_pages() && !ranges.empty()) {
    const auto ahead = tokens_in({part.stop, ranges.back().stop});
    label += ' ' + std::to_string(ranges.size()) + ' ' +
             to_hex(sha256({bytes_of(ranges), bytes_of(ahead)}));
  }
  label += '\n';
  const int64_t block = block_start(part.stop);
  const Digest before = digest_at(block).digest;
  return to_hex(sha256({before, bytes_of(label), bytes_of(tokens_in({block, part.stop}))}));
}

std::vector<std::string> PrefixKeys::of(std::span<const Part> parts) const {
  std::vector<std::string> keys;
  keys.reserve(parts.size());
  for (const Part& part : parts) keys.push_back(of(part));
  return keys;
}

Header part_header(const TransferContext& context, const Part& part, const std::string& key,
                   std::span<const Range> ranges) {
  Header header{context.identity, {}};
  header.metadata["kind"] = kind_name(part.kind);
  header.metadata["key"] = key;
  header.metadata["length"] = std::to_string(part.stop);
  if (part.kind == Part::Kind::kBlock) {
    add_layer_tensors(header, context.model(), part.group, part.stop - part.rows().start);
  } else if (part.kind == Part::Kind::kStates) {
    add_state_tensors(header, context.model(), 1);
  }
  add_bidirectional_tensor(header, ranges);
  return header;
}

void check_part(const TransferContext& context, const RecordReader& record, const Part& part,
                const std::string& key) {
  if (record.text("key") != key) fail<BadRecord>("it was stored under another key");
  check_identity(record, context.identity);
  BidirectionalRanges ranges;
  if (part.kind == Part::Kind::kRanges) {
    ranges = read_bidirectional(record, part.stop);
    if (ranges.empty() || ranges.back().stop != part.stop) {
      fail<BadRecord>("it is damaged: its ranges do not end at its length");
    }
  }
  record.expect(part_header(context, part, key, ranges).tensors);
}

int64_t part_bytes(const Model& model, const Part& part) {
  const int64_t header = 1024 * (1 + std::ssize(model.layers) + std::ssize(model.states));
  if (part.kind == Part::Kind::kRanges) return header + part.stop / 2 * int64_t{sizeof(Range)};
  if (!part.has_pages()) return header;
  if (part.kind == Part::Kind::kStates) return header + model.snapshot_bytes;
  const int64_t token_bytes = ceil_div(model.groups[part.group].page_bytes, model.page_size);
  return header + token_bytes * (part.stop - part.rows().start);
}

}  // namespace pagedkv

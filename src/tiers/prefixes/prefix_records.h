// How a prefix is cut into the records of a store, and what they are called.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "pagedkv/sequence.h"
#include "pages/cursor.h"
#include "store/digest.h"
#include "store/record/record.h"
#include "tiers/transfer.h"

namespace pagedkv {

/// Prefixes are cut at multiples of this, whatever the page size.
inline constexpr int64_t kBlockTokens = 64;

constexpr int64_t block_start(int64_t position) { return position - position % kBlockTokens; }

/// One record of a prefix.
struct Part {
  enum class Kind : uint8_t {
    kBlock,   // The rows of one group, from the start of a block to `stop`.
    kStates,  // The snapshot at `stop`.
    kMarker,  // No data. It says that a snapshot was stored in the block from `stop` on.
    kRanges,  // The bidirectional ranges of a prefix, the last of which ends at `stop`.
    // No data. It says that such a list ends in the block from `stop` on. That of the first block
    // is written with every list, so that one key tells a look-up whether to search at all.
    kRangesMarker,
  };

  Kind kind = Kind::kBlock;
  int64_t stop = 0;
  size_t group = 0;

  [[nodiscard]] Range rows() const { return {block_start(stop - 1), stop}; }
  /// Whether its record is a copy of pages or of a snapshot.
  [[nodiscard]] bool has_pages() const { return kind == Kind::kBlock || kind == Kind::kStates; }
  auto operator<=>(const Part&) const = default;  // NOLINT(modernize-use-nullptr): a false alarm.
};

constexpr Part whole_block(size_t group, int64_t start) {
  return {Part::Kind::kBlock, start + kBlockTokens, group};
}

/// The keys of the parts of one prompt. Each covers the model, the scope and all tokens so far.
/// That of a part with pages also covers the bidirectional ranges that it depends on, with all
/// their ids, so nothing that was computed with a range can be found without knowing that range.
class PrefixKeys {
 public:
  /// With `head`, `tokens` follow it, and parts must end within them or at position 0.
  PrefixKeys(const Metadata& identity, const std::string& scope, std::vector<Token> tokens,
             BidirectionalRanges ranges, const std::optional<PrefixDigest>& head = {});

  /// A `head` for later keys. `position` is the start of a block within the tokens.
  [[nodiscard]] PrefixDigest digest_at(int64_t position) const;

  /// They must lie within the tokens.
  void set_ranges(BidirectionalRanges ranges) { ranges_ = std::move(ranges); }
  [[nodiscard]] const BidirectionalRanges& ranges() const { return ranges_; }

  [[nodiscard]] std::string of(const Part& part) const;
  [[nodiscard]] std::vector<std::string> of(std::span<const Part> parts) const;

 private:
  [[nodiscard]] std::span<const Token> tokens_in(Range positions) const;

  Digest root_;    // Of the model and the scope.
  int64_t start_;  // The position of the first of `tokens_`.
  std::vector<Token> tokens_;
  BidirectionalRanges ranges_;
  std::vector<Digest> chain_;  // For each block from `start_` on: a digest of all before it.
};

/// The header of a part's record. `ranges` are those that it lists.
Header part_header(const TransferContext& context, const Part& part, const std::string& key,
                   std::span<const Range> ranges);

/// Errors: BadRecord unless `record` is that part.
void check_part(const TransferContext& context, const RecordReader& record, const Part& part,
                const std::string& key);

/// An upper estimate of the size of a part's record.
int64_t part_bytes(const Model& model, const Part& part);

}  // namespace pagedkv

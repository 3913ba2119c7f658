// How a prefix is cut into the records of a store, and what they are called.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "pagedkv/sequence.h"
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
  };

  Kind kind = Kind::kBlock;
  int64_t stop = 0;
  size_t group = 0;

  [[nodiscard]] Range rows() const { return {block_start(stop - 1), stop}; }
  auto operator<=>(const Part&) const = default;  // NOLINT(modernize-use-nullptr): a false alarm.
};

constexpr Part whole_block(size_t group, int64_t start) {
  return {Part::Kind::kBlock, start + kBlockTokens, group};
}

/// The keys of the parts of one prompt. Each covers the model, the scope and all tokens so far.
class PrefixKeys {
 public:
  PrefixKeys(const Metadata& identity, const std::string& scope, std::vector<Token> tokens);

  [[nodiscard]] std::string of(const Part& part) const;
  [[nodiscard]] std::vector<std::string> of(std::span<const Part> parts) const;

 private:
  std::vector<Token> tokens_;
  std::vector<Digest> chain_;  // [block]: a digest of everything before that block.
};

/// The header of a part's record.
Header part_header(const TransferContext& context, const Part& part, const std::string& key);

/// Errors: BadRecord unless `record` is that part.
void check_part(const TransferContext& context, const RecordReader& record, const Part& part,
                const std::string& key);

/// An upper estimate of the size of a part's record.
int64_t part_bytes(const Model& model, const Part& part);

}  // namespace pagedkv

#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "lines.h"
#include "pagedkv/sequence.h"

namespace pagedkv::cli {

inline constexpr int64_t kDefaultBlockSize = 512;

inline int64_t ceil_div(int64_t count, int64_t size) { return (count + size - 1) / size; }

struct Request {
  bool by_block = false;  // Whether each id stands for a block, or for a token.
  std::vector<Token> ids;
  int64_t tokens = 0;
};

/// Reads JSON Lines with `hash_ids` and `input_length`, or with `tokens`.
class TraceReader {
 public:
  TraceReader(const std::string& path, int64_t block_size)
      : lines_(path), block_size_(block_size) {}

  /// Returns false at the end. Throws at a bad line, naming it.
  bool next(Request& request);

  /// Whether the lines so far fit the block size and neither half nor twice that.
  [[nodiscard]] bool settles_block_size() const { return !fits_half_ && !fits_twice_; }

  [[nodiscard]] bool by_block() const { return by_block_.value_or(false); }

  [[nodiscard]] std::optional<double> progress() const { return lines_.progress(); }

 private:
  LineReader lines_;
  int64_t block_size_;
  bool fits_half_ = true;
  bool fits_twice_ = true;
  std::string line_;
  std::optional<bool> by_block_;  // The first line decides it for the whole trace.
};

}  // namespace pagedkv::cli

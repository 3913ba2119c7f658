#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "lines.h"
#include "pagedkv/sequence.h"

namespace pagedkv::cli {

inline constexpr int64_t kBlockTokens = 512;

inline int64_t ceil_div(int64_t count, int64_t size) { return (count + size - 1) / size; }

struct Request {
  bool by_block = false;  // Whether each id stands for a block, or for a token.
  std::vector<Token> ids;
  int64_t tokens = 0;
};

/// Reads JSON Lines with `hash_ids` and `input_length`, or with `tokens`.
class TraceReader {
 public:
  explicit TraceReader(const std::string& path) : lines_(path) {}

  /// Returns false at the end. Throws at a bad line, naming it.
  bool next(Request& request);

  [[nodiscard]] std::optional<double> progress() const { return lines_.progress(); }

 private:
  LineReader lines_;
  std::string line_;
  std::optional<bool> by_block_;  // The first line decides it for the whole trace.
};

}  // namespace pagedkv::cli

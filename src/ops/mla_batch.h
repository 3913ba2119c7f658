// The requests of a call to one of the MLA operators.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "ops/arguments.h"
#include "ops/call_context.h"

namespace pagedkv::ops {

/// Consecutive tokens of one request: where they lie in it, and in a dense tensor of all requests.
struct Stretch {
  int64_t position = 0;
  int64_t row = 0;
  int64_t count = 0;
};

enum class Tokens : uint8_t { kCached, kNew };

/// The lengths of a call's requests. What can be read of them on the host is checked there.
class Batch {
 public:
  /// Null stands for lengths that the operator does not take. `count_name` names `count`.
  Batch(CallContext& context, const char* count_name, int64_t count,
        const TensorView* cached_lengths, const TensorView* all_lengths);

  [[nodiscard]] int64_t size() const { return requests_.count; }

  /// Whether all the lengths are on the host. If not, there are no stretches.
  [[nodiscard]] bool is_known() const { return !requests_.cached.on_gpu && !requests_.all.on_gpu; }
  [[nodiscard]] std::span<const Stretch> stretches(Tokens tokens) const {
    return tokens == Tokens::kNew ? new_ : cached_;
  }

  /// Checks that no request has more than `longest` tokens, or new ones. `name` is a literal.
  void limit(const char* name, int64_t longest, bool of_new);

  /// The rows that the tensors of `tokens` must have, one of which is `view`.
  int64_t rows(Tokens tokens, const TensorView& view);

  [[nodiscard]] Requests moving(Tokens tokens) const;

 private:
  std::string_view call_;
  Requests requests_;
  std::vector<Stretch> cached_;
  std::vector<Stretch> new_;
};

/// Cuts each request's stretch at the ends of blocks, and calls `body(request, piece)`.
template <class Body>
void for_each_block(std::span<const Stretch> stretches, int64_t block_size, const Body& body) {
  for (int64_t request = 0; Stretch rest : stretches) {
    while (rest.count > 0) {
      const int64_t count = std::min(rest.count, block_size - rest.position % block_size);
      body(request, Stretch{rest.position, rest.row, count});
      rest = {rest.position + count, rest.row + count, rest.count - count};
    }
    ++request;
  }
}

}  // namespace pagedkv::ops
